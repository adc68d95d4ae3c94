"""Where a batch's new tokens lie, worked out on the device, for torch tensors and JAX arrays."""

import sys
from typing import Any

from attnc.call.wording import is_tensor


def library(like: Any) -> Any:
    return sys.modules["torch" if is_tensor(like) else "jax.numpy"]


def cast(value: Any, dtype: Any) -> Any:
    return value.to(dtype) if is_tensor(value) else value.astype(dtype)


def counting(size: int, like: Any) -> Any:
    where = {"device": like.device} if is_tensor(like) else {}
    return library(like).arange(size, dtype=like.dtype, **where)


def request_of_row(cu_q_lens: Any, tokens: int) -> Any:
    """i32[tokens]. A padding row gets the number of requests."""
    xp = library(cu_q_lens)
    # torch searches only contiguous tensors without a warning, and a sum is one.
    found = xp.searchsorted(cu_q_lens[1:] + 0, counting(tokens, cu_q_lens), side="right")
    return cast(found, xp.int32)


def positions(cu_q_lens: Any, kv_lens: Any, tokens: int) -> tuple[Any, Any]:
    """Each row's request, and its place in that request's cache; -1 for a padding row."""
    requests = kv_lens.shape[0]
    request = request_of_row(cu_q_lens, tokens)
    if not requests:
        return request, request - 1
    # A request's last row is its last key.
    shift = (kv_lens - cu_q_lens[1:])[request.clip(max=requests - 1)]
    place = counting(tokens, cu_q_lens) + shift
    return request, library(place).where(request < requests, place, -1)
