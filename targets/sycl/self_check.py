"""Whether the XMX kernels may stand in for the portable ones on the user's own device."""

import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Input, Type, Variant
from attnc.targets.base import DenseKernels, IndexKernels, Kernels

# A decode and a prefill, so both tilings run, each over several tiles of keys and a partial one.
_Q_LENS, _KV_LENS = (1, 70), (150, 201)
# Int inputs are all one of these. Under some of them, a mask should show keys.
_FILLS = (200, 1, 0)


def trusted(
    variant: Variant, portable: Kernels, xmx: Callable[[], Kernels], device: torch.device
) -> Kernels:
    """The XMX kernels if they build, run and match. Otherwise the portable ones, with a warning."""
    try:
        candidate = xmx()
        compare = _doubt_of_picks if variant.is_indexer else _doubt
        doubt = compare(variant, portable, candidate, device)
    except TargetError as error:
        doubt = str(error)
    if doubt is None:
        return candidate
    warnings.warn(
        f"`{variant.name}` runs without XMX on {device}: {doubt}. "
        "Set ATTNC_SYCL_BODY=portable to skip this check.",
        RuntimeWarning,
        stacklevel=2,
    )
    return portable


def _doubt(variant: Variant, portable: Kernels, xmx: Kernels, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def normal(dtype: DType, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return drawn.to(getattr(torch, dtype.element)).to(device)

    keys, one_cache = max(_KV_LENS), variant.latent or variant.fused
    q = normal(variant.dtype, sum(_Q_LENS), variant.heads, variant.head_dim)
    k_cache: Any
    if isinstance(variant.kv_dtype, DType):
        k_cache = normal(variant.kv_dtype, keys, *variant.cache_shape[1:])
        shape = keys, variant.kv_heads, variant.value_dim
        v_cache = None if one_cache else normal(variant.kv_dtype, *shape)
    else:
        k = normal(variant.dtype, keys, variant.kv_heads, variant.head_dim)
        v = None if one_cache else normal(variant.dtype, *k.shape[:2], variant.value_dim)
        k_cache, v_cache = (
            x if x is None else x.flatten(0, 1) for x in _appended(variant, portable, k, v)
        )
    arguments = (
        q,
        k_cache,
        v_cache,
        _ints(device, 0, *accumulate(_Q_LENS)),
        _ints(device, *_KV_LENS),
        None,
    )

    def results(kernels: Kernels, fill: int) -> list[Tensor]:
        """out [tokens, heads, dim] and lse [heads, tokens]. Dense requests take a call each."""
        given = {i.name: _input(variant, i, fill, device, keys) for i in variant.read_inputs}
        given["return_lse"] = True
        if not variant.dense:
            both = kernels.attention(*arguments, kv_starts=_ints(device, 0, 0), splits=1, **given)
            return [part.float().cpu() for part in both]
        outs, lses = [], []
        for rows, kv_len in zip(q.split(list(_Q_LENS)), _KV_LENS, strict=True):
            tensors: Any = rows, *(x if x is None else x[:kv_len] for x in arguments[1:3])
            batch: Any = [x if x is None else x.transpose(0, 1)[None] for x in tensors]
            out, lse = cast(DenseKernels, kernels).dense(*batch, **given)
            outs.append(out[0].transpose(0, 1))
            lses.append(lse[0])
        return [torch.cat(outs).float().cpu(), torch.cat(lses, 1).cpu()]

    saw_keys = [False] * len(_Q_LENS)
    for fill in _FILLS:
        (out, lse), (got, got_lse) = results(portable, fill), results(xmx, fill)
        # XMX rounds its weights, and the keys and values of a wider cache, to `dtype`.
        slack = 4 * torch.finfo(q.dtype).eps
        size = float(out.nan_to_num(0, 0, 0).abs().max())
        for name, a, b, bound in ("out", got, out, slack * size), ("lse", got_lse, lse, slack):
            if not torch.allclose(a, b, rtol=1e-5, atol=bound, equal_nan=True):
                return f"in a self-check, its `{name}` differed from the portable body's"
        for r, rows in enumerate(out.nan_to_num(0).split(list(_Q_LENS))):
            saw_keys[r] |= bool(rows.any())
        if all(saw_keys):
            return None
    return "the self-check found no inputs under which the mask shows a key"


def _doubt_of_picks(
    variant: Variant, portable: Kernels, xmx: Kernels, device: torch.device
) -> str | None:
    """Small whole numbers have exact products in both bodies, so their picks must be equal."""
    assert variant.top is not None
    generator = torch.Generator().manual_seed(0)

    def whole(least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=generator, device="cpu").to(device)

    dtype = getattr(torch, variant.dtype.element)
    q = whole(-2, 2, sum(_Q_LENS), variant.heads, variant.head_dim).to(dtype)
    keys = whole(-2, 2, max(*_KV_LENS, variant.page), 1, variant.head_dim).to(dtype)
    k_cache, _ = _appended(variant, portable, keys)
    # Rows must see more keys than they pick. Pages repeat, so the cache stays small.
    kv_lens = [length + 2 * variant.top for length in _KV_LENS]
    columns = -(-max(kv_lens) // variant.page)
    table = whole(0, len(keys) // variant.page - 1, len(kv_lens), columns).int()
    batch = _ints(device, 0, *accumulate(_Q_LENS)), _ints(device, *kv_lens), table

    def picks(kernels: Kernels, queries: Tensor, fill: int) -> Tensor:
        given = {
            i.name: _input(variant, i, fill, device, max(kv_lens)) for i in variant.read_inputs
        }
        return cast(IndexKernels, kernels).index(queries, k_cache, *batch, **given)

    for fill in _FILLS:
        expected = picks(portable, q, fill)
        if not torch.equal(picks(xmx, q, fill), expected):
            return "in a self-check, its picks differed from the portable body's"
        if not torch.equal(picks(portable, q.roll(1, -1), fill), expected):
            return None
    return "the self-check found no inputs under which the picks depend on the queries"


def _ints(device: torch.device, *values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _appended(variant: Variant, kernels: Kernels, k: Tensor, v: Tensor | None = None) -> list[Any]:
    """Caches whose first slots hold these rows, and the others zeros."""
    pages = -(-len(k) // variant.page)

    def zeros(cache: str, element: str) -> Tensor:
        return k.new_zeros((pages, *variant.shape_of(cache)), dtype=getattr(torch, element))

    caches: list[Any] = [zeros("k", variant.kv_dtype.element)]
    caches += [None if v is None else zeros("v", variant.v_dtype.element)]
    kernels.append(k, v, caches[0], caches[1], torch.arange(len(k), device=k.device))
    return caches


def _input(variant: Variant, input: Input, fill: int, device: torch.device, keys: int) -> Any:
    number = {Type.BOOL: True, Type.I32: fill, Type.F32: 0.125}[input.type]
    sizes = {"requests": len(_Q_LENS), "tokens": sum(_Q_LENS), "_": keys}
    shape = [dim if isinstance(dim, int) else sizes[dim] for dim in input.dims]
    if input is variant.keys:
        blocks = -(-keys // variant.key_block)
        if input.dims[-1] == "_":
            shape[-1] = blocks
        spread = torch.arange(shape[-1], device=device) * 37 % blocks
        return spread.int().expand(shape)
    return torch.tensor(number, device=device).expand(shape) if shape else number
