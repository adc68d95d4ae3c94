"""What users call. A call that torch traces or differentiates is recorded; any other is made."""

from typing import Any, Literal, NoReturn, overload

from attnc.call import dispatch, shared
from attnc.call.arrays import Array
from attnc.call.attention import Attention
from attnc.call.dense import Series
from attnc.call.index import Index
from attnc.call.plan import Plan
from attnc.call.tracing import is_traced, is_training
from attnc.call.wording import NeedsGradient, wrong
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target


class Op:
    """Attention for one variant. `attnc.load` and `attnc.compile` make it.

    A call takes torch tensors or JAX arrays. Kernels are built at the first call on each device. A
    wrong argument raises InputError before anything is launched or written.
    """

    _kind: type[Attention | Index] = Attention

    def __init__(self, variant: Variant, target: str | Target = dispatch.AUTO) -> None:
        if variant.is_indexer != (self._kind is Index):
            right = "attnc.Indexer" if variant.is_indexer else "attnc.Op"
            raise wrong("variant", "a block of this class's kind", variant.name, f"use {right}")
        self.__setstate__({"_entry": self._kind(variant, target)})

    def __getstate__(self) -> dict[str, Any]:
        """The entry has the variant."""
        return {name: value for name, value in vars(self).items() if name != "variant"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._entry = entry = state["_entry"]
        self.variant: Variant = entry.variant
        self.target: str = dispatch.AUTO if entry.named is None else entry.named.name
        # The `spec` and `target` arguments of `torch.ops.attnc`.
        self.identity: tuple[str, str] = entry.identity

    def __repr__(self) -> str:
        return repr(self._entry)

    @overload
    def __call__(
        self, /, *arguments: Array | None, return_lse: Literal[True], **keywords: Any
    ) -> tuple[Array, Array]: ...

    @overload
    def __call__(
        self, /, *arguments: Array | None, return_lse: Literal[False] = False, **keywords: Any
    ) -> Array: ...

    def __call__(  # type: ignore[misc]
        self,
        /,
        q: Array,
        k_cache: Array,
        v_cache: Array | None,
        cu_q_lens: Array,
        kv_lens: Array,
        block_table: Array | None = None,
        **keywords: Any,
    ) -> Any:
        """`out[tokens, heads, value_dim]`, and with `return_lse` also `lse[heads, tokens]`.

        The keywords are `kv_starts`, `k_scale`, `v_scale`, `key_range`, `out`, `plan`, `max_q_len`,
        `splits`, `check`, `return_lse` and the spec's inputs.
        """
        if not is_traced(q):
            try:
                return self._entry.attend(
                    q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, keywords
                )
            except NeedsGradient:
                pass
        from attnc.call.torch.recording import TracedOp

        positional = q, k_cache, v_cache, cu_q_lens, kv_lens, block_table
        return TracedOp(self.identity)(*positional, **keywords)

    @overload
    def dense(
        self, /, q: Array, k: Array, v: Array | None, *, return_lse: Literal[True], **inputs: Any
    ) -> tuple[Array, Array]: ...

    @overload
    def dense(
        self,
        /,
        q: Array,
        k: Array,
        v: Array | None,
        *,
        return_lse: Literal[False] = False,
        **inputs: Any,
    ) -> Array: ...

    def dense(self, /, q: Array, k: Array, *v: Array | None, **keywords: Any) -> Any:
        """Attention on `[batch, heads, length, dim]`, as `scaled_dot_product_attention` takes it.

        It gives `out[batch, heads, q_len, value_dim]`, and with `return_lse` also
        `lse[batch, heads, q_len]`. Each row of the batch is a request, whose queries are its last
        positions. `v` is None for a latent variant. The other keywords are the spec's inputs.
        """
        if len(v) > 1:
            raise InputError("`dense` takes `q`, `k` and `v`, and then only keywords")
        # A spec may have an input named `v`.
        values = v[0] if v else keywords.pop("v", None)
        if not (is_traced(q) or is_training(q)):
            try:
                return self._entry.dense(q, k, values, **keywords)
            except NeedsGradient:
                pass
        from attnc.call.torch.recording import TracedOp

        return TracedOp(self.identity).dense(q, k, values, **keywords)

    def plan(self, /, cu_q_lens: Array, kv_lens: Array, *, tokens: int, **keywords: Any) -> Plan:
        """Plan a step once for all its layers. A plan changes a call's speed, never its result.

        The keywords are `block_table`, `max_q_len`, `key_range`, `splits`, `out` and the inputs, of
        which it needs only those that bound the mask. With the table, it finds shared prefixes.
        `out` is refreshed in place, for calls that were captured.
        """
        made: Plan
        if is_traced(cu_q_lens):
            from attnc.call.torch.recording import plan

            made = plan(self._entry, cu_q_lens, kv_lens, tokens=tokens, **keywords)
        else:
            made = self._entry.plan(cu_q_lens, kv_lens, tokens=tokens, **keywords)
        return made

    def append(
        self,
        k: Array,
        v: Array | None,
        k_cache: Array,
        v_cache: Array | None,
        slots: Array,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
        *,
        check: bool = False,
    ) -> tuple[Array, Array | None]:
        """Store `k[i] / k_scale` and `v[i] / v_scale` at `slots[i]`, in place.

        JAX caches are donated: go on with those that are returned. An indexer has None for `v` and
        `v_cache`.
        """
        entry = self._entry
        if is_traced(k):
            from attnc.call.torch.recording import TracedOp

            entry = TracedOp(self.identity)
        new = entry.append(k, v, k_cache, v_cache, slots, k_scale, v_scale, check=check)
        return new[0], new[1]


class Indexer(Op):
    """Chooses the keys of sparse attention. `attnc.load` and `attnc.compile` make it.

    There is one key a token, so keys and their cache may leave out the axis of KV heads.
    """

    _kind = Index

    def __call__(  # type: ignore[override]
        self,
        /,
        q: Array,
        k_cache: Array,
        cu_q_lens: Array,
        kv_lens: Array,
        block_table: Array,
        **keywords: Any,
    ) -> Any:
        """`i32[tokens, top]`: each row's picks in rising order of position, then -1s.

        The keywords are `k_scale`, `out`, `check` and the spec's inputs.
        """
        positional = q, k_cache, cu_q_lens, kv_lens, block_table
        if is_traced(q):
            from attnc.call.torch.recording import index

            return index(self.identity, *positional, **keywords)
        return self._entry.index(*positional, **keywords)

    def dense(self, /, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(
            f"`{self.variant.name}` is an indexer, which has no dense call; page its keys"
        )

    def plan(self, /, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"`{self.variant.name}` is an indexer, which takes no plan; just call it")


def dense_series(op: Op, q: Array, k: Array, v: Array, /, **inputs: Any) -> Series | None:
    """For engines: see `Dense.series`."""
    series: Series | None = op._entry.dense_series(q, k, v, **inputs)
    return series


def merge_states(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    target: str | Target = dispatch.AUTO,
    out: Array | None = None,
    lse_out: Array | None = None,
) -> tuple[Array, Array]:
    """Attention over two sets of keys, from the results over each.

    An infinite lse marks an empty part. `out` and `lse_out` may each be one of the inputs.
    """
    if not is_traced(out_a):
        try:
            return shared.merge_states(out_a, lse_a, out_b, lse_b, target, out, lse_out)
        except NeedsGradient:
            pass
    from attnc.call.torch.recording import merge_states as record

    return record((out_a, lse_a, out_b, lse_b), target, out, lse_out)


def to_slots(
    picks: Array,
    request_of_row: Array,
    block_table: Array,
    page: int,
    target: str | Target = dispatch.AUTO,
) -> Array:
    """Positions within each row's request as slots of the cache; -1 where there is none."""
    if is_traced(picks):
        from attnc.call.torch.recording import to_slots as record

        return record((picks, request_of_row, block_table, page), target)
    return shared.to_slots(picks, request_of_row, block_table, page, target)
