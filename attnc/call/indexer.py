"""A compiled indexer: checks a call's arguments, then hands them to a target."""

from typing import Any, NoReturn, cast

from attnc.call.arrays import I32, Array, arrays_of
from attnc.call.metadata import check_metadata
from attnc.call.op import Op
from attnc.call.signature import batch, paging
from attnc.call.torch.overlap import apart, writable
from attnc.call.tracing import is_traced
from attnc.call.wording import flag, wrong, wrong_shape
from attnc.dsl.errors import InputError
from attnc.targets.base import IndexKernels

_KEYWORDS = ("k_scale", "out", "check")


class Indexer(Op):
    """Chooses the keys of sparse attention. `attnc.load` and `attnc.compile` make it.

    There is one key a token, so keys and their cache may leave out the axis of KV heads.
    """

    _indexes = True

    def __repr__(self) -> str:
        return f"<attnc.Indexer {self.variant.name} on {self.target}>"

    def __call__(  # type: ignore[override]
        self,
        /,
        q: Array,
        k_cache: Array,
        cu_q_lens: Array,
        kv_lens: Array,
        block_table: Array,
        *,
        k_scale: Array | float | None = None,
        out: Array | None = None,
        check: bool = False,
        **inputs: Any,
    ) -> Array:
        """`i32[tokens, top]`: each row's picks in rising order of position, then -1s."""
        if is_traced(q):
            from attnc.call.torch.recording import index

            inputs.update(k_scale=k_scale, check=check)
            return index(self.identity, (q, k_cache, cu_q_lens, kv_lens, block_table), inputs, out)
        signature, top = self._signature, self.variant.top
        assert top is not None
        arrays = arrays_of("q", q)
        tokens = signature.queries(q, arrays)
        requests = batch(cu_q_lens, kv_lens, None, arrays)
        if block_table is None:
            raise wrong("block_table", "a block table, as an indexer's cache is paged", "None")
        paging(block_table, None, requests, arrays)
        k_cache = _with_head_axis(k_cache, 4)
        signature.caches(k_cache, None, True, arrays)
        if k_scale is not None:
            k_scale = signature.scale("k_scale", k_scale, arrays)
        signature.inputs(inputs, signature.required, _KEYWORDS, tokens, requests, arrays)
        if out is not None:
            arrays.in_place("out")
            if (shape := arrays.shape("out", out, I32)) != (tokens, top):
                raise wrong_shape("out", shape, ("tokens", tokens), ("top", top))
            arrays.channels("out", out)
            writable("out", out)
            lengths = ("cu_q_lens", cu_q_lens), ("kv_lens", kv_lens), ("block_table", block_table)
            apart("out", out, ("q", q), ("k_cache", k_cache), *lengths, *inputs.items())
        if check is not False:
            flag("check", check)
            check_metadata(
                self.variant,
                arrays,
                tokens=tokens,
                cache_size=k_cache.shape[0],
                cu_q_lens=cu_q_lens,
                kv_lens=kv_lens,
                block_table=block_table,
                kv_starts=None,
                key_range=None,
                max_q_len=None,
                inputs=inputs,
            )

        kernels = cast(IndexKernels, self._kernels.get(arrays) or self._build(arrays))
        if not (tokens and requests and block_table.shape[1] and k_cache.shape[0]):
            none: Array = arrays.full((tokens, top), -1, "int32") if out is None else out.fill_(-1)
            return none
        if out is not None:
            inputs["out"] = out  # entry points on JAX arrays have no such keyword
        arguments = q, k_cache, cu_q_lens, kv_lens, block_table
        return cast(Array, kernels.index(*arguments, k_scale=k_scale, **inputs))

    def plan(self, /, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"`{self.variant.name}` is an indexer, which takes no plan; just call it")

    def append(
        self,
        k: Array,
        v: Array | None,
        k_cache: Array,
        v_cache: Array | None,
        slots: Array,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
    ) -> tuple[Array, Array | None]:
        """As `Op.append`, with None for `v` and `v_cache`."""
        if is_traced(k):
            return super().append(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        arrays = arrays_of("k", k)
        cache = _with_head_axis(k_cache, 4)
        new, _ = super().append(_with_head_axis(k, 3), v, cache, v_cache, slots, k_scale, v_scale)
        if arrays.device is not None:  # torch wrote in place
            return k_cache, None
        return (new if cache is k_cache else new[:, :, 0]), None


def _with_head_axis(value: Any, rank: int) -> Any:
    """Anything that is not one axis short is left for the signature to judge."""
    return value[..., None, :] if getattr(value, "ndim", None) == rank - 1 else value
