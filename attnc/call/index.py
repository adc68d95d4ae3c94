"""An eager call of an indexer."""

from typing import Any

from attnc.call import slots
from attnc.call.adapt import arrays_of
from attnc.call.entry import Entry
from attnc.call.metadata import check_metadata
from attnc.call.narrowing import checked_lengths
from attnc.call.torch.overlap import apart
from attnc.call.wording import flag, wrong

_KEYWORDS = ("k_scale", "out", "check")


class Index(Entry):
    def index(
        self,
        q: Any,
        k_cache: Any,
        cu_q_lens: Any,
        kv_lens: Any,
        block_table: Any,
        /,
        *,
        k_scale: Any = None,
        out: Any = None,
        check: bool = False,
        **inputs: Any,
    ) -> Any:
        checks, arrays = self.checks, arrays_of("q", q)
        if block_table is None:
            raise wrong("block_table", "a block table, as an indexer's cache is paged", "None")
        k_cache = _with_head_axis(k_cache, 4)
        kv_lens = checked_lengths(checks.ints, inputs, kv_lens, check)
        if self.variant.slot_sources:
            slots.fill_paged(self.variant, inputs, k_cache, block_table, None)
        metadata = cu_q_lens, kv_lens, block_table, None, None
        tokens, requests = checks.call(q, k_cache, None, *metadata, out, arrays)
        if k_scale is not None:
            k_scale = checks.number("k_scale", k_scale, arrays)
        checks.inputs(inputs, checks.required, _KEYWORDS, tokens, requests, arrays)
        if out is not None:
            lengths = ("cu_q_lens", cu_q_lens), ("kv_lens", kv_lens), ("block_table", block_table)
            apart("out", out, ("q", q), ("k_cache", k_cache), *lengths, *inputs.items())
        for name in checks.unread:
            inputs.pop(name, None)
        if check is not False:
            flag("check", check)
            check_metadata(self.variant, arrays, tokens, k_cache.shape[0], *metadata, None, inputs)

        kernels = self.kernels(arrays)
        if not (tokens and requests and block_table.shape[1] and k_cache.shape[0]):
            shape = tokens, self.variant.top or 0
            return arrays.full(shape, -1, "int32") if out is None else out.fill_(-1)
        if out is not None:
            inputs["out"] = out  # entry points on JAX arrays have no such keyword
        return kernels.index(q, k_cache, cu_q_lens, kv_lens, block_table, k_scale=k_scale, **inputs)

    def append(self, k: Any, v: Any, k_cache: Any, *others: Any, **more: Any) -> tuple[Any, Any]:
        arrays, cache = arrays_of("k", k), _with_head_axis(k_cache, 4)
        new, _ = super().append(_with_head_axis(k, 3), v, cache, *others, **more)
        if arrays.device is not None:  # torch wrote in place
            return k_cache, None
        return (new if cache is k_cache else new[:, :, 0]), None


def _with_head_axis(value: Any, rank: int) -> Any:
    """Anything that is not one axis short is left for the checks to judge."""
    return value[..., None, :] if getattr(value, "ndim", None) == rank - 1 else value
