"""int64 arrays as a spec's `i32` inputs. Only the device knows whether a value was lost."""

import math
from collections.abc import Iterable
from typing import Any

from attnc.call.adapt import arrays_of
from attnc.call.arrays import I32
from attnc.call.wording import is_jax_array, is_tensor, wrong


def narrow(names: Iterable[str], inputs: dict[str, Any], q: Any, check: object) -> Any:
    """Replaces the int64 arrays among `inputs`. If there are any, returns whether one changed."""
    some = None
    for name in names:
        wide: Any = inputs.get(name)
        if getattr(wide, "itemsize", 0) != 8 or not str(wide.dtype).endswith("int64"):
            continue
        if not (is_tensor(wide) or is_jax_array(wide)):
            continue
        arrays = arrays_of("q", q)
        arrays.shape(name, wide, ("int32", "int64"))
        inputs[name] = wide.int() if is_tensor(wide) else wide.astype("int32")
        lost = inputs[name] != wide
        if check is True and (at := arrays.read(name, lost)).any():
            raise wrong(name, "values that fit in an i32", str(arrays.read(name, wide)[at][0]))
        some = lost.any() if some is None else some | lost.any()
    return some


def checked_lengths(names: Iterable[str], inputs: dict[str, Any], kv_lens: Any, check: Any) -> Any:
    """Narrows `inputs`. Once a value is lost the lengths are -1, which gives NaN."""
    if (lost := narrow(names, inputs, kv_lens, check)) is None:
        return kv_lens
    arrays_of("kv_lens", kv_lens).shape("kv_lens", kv_lens, I32)
    return spoiled_lengths(kv_lens, lost)


def spoiled_lengths(kv_lens: Any, lost: Any) -> Any:
    return kv_lens.masked_fill(lost, -1) if is_tensor(lost) else kv_lens | -lost.astype("int32")


def spoiled(result: Any, lost: Any) -> Any:
    """A dense call's result. One channel of each row is NaN, as all would take a pass over it."""
    if isinstance(result, tuple):
        out, lse = result
        return spoiled(out, lost), spoiled(lse[..., None], lost)[..., 0]
    if is_tensor(result):
        result[..., 0].masked_fill_(lost, math.nan)
        return result
    library = result.__array_namespace__()
    return result.at[..., 0].set(library.where(lost, math.nan, result[..., 0]))
