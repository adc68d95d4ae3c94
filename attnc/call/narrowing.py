"""int64 arrays as a spec's `i32` inputs."""

from collections.abc import Iterable
from typing import Any

from attnc.call.adapt import arrays_of
from attnc.call.arrays import I32
from attnc.call.wording import is_jax_array, is_tensor, wrong


def narrow(names: Iterable[str], inputs: dict[str, Any], kv_lens: Any, check: object) -> Any:
    """Replaces the int64 arrays among `inputs`, and returns the `kv_lens` to call with.

    Only the device knows whether a value was lost. If so the lengths are -1, which gives NaN.
    """
    for name in names:
        wide: Any = inputs.get(name)
        if getattr(wide, "itemsize", 0) != 8 or not str(wide.dtype).endswith("int64"):
            continue
        if not (is_tensor(wide) or is_jax_array(wide)):
            continue
        arrays = arrays_of("kv_lens", kv_lens)
        arrays.shape("kv_lens", kv_lens, I32)
        arrays.shape(name, wide, ("int32", "int64"))
        inputs[name] = wide.int() if is_tensor(wide) else wide.astype("int32")
        lost = inputs[name] != wide
        if check is True and (at := arrays.read(name, lost)).any():
            raise wrong(name, "values that fit in an i32", str(arrays.read(name, wide)[at][0]))
        if is_tensor(wide):
            kv_lens = kv_lens.masked_fill(lost.any(), -1)
        else:
            kv_lens = kv_lens | -lost.any().astype("int32")
    return kv_lens
