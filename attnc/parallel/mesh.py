"""An op whose heads lie along one axis of a JAX mesh."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attnc.call.op import Op
from attnc.call.wording import describe, is_jax_array, wrong
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Layout
from attnc.parallel.heads import HeadShard

_STATIC = "max_q_len", "splits", "return_lse"
_spec: Any = PartitionSpec


class MeshOp:
    """Called as the op is, on whole arrays. Each device runs its own heads, and none waits."""

    def __init__(self, op: Op, mesh: Mesh, axis: str) -> None:
        if not isinstance(mesh, Mesh):
            raise wrong("mesh", "a jax.sharding.Mesh", describe(mesh))
        if axis not in mesh.axis_names:
            raise wrong("axis", f"one of the mesh's axes, {mesh.axis_names}", repr(axis))
        self._mesh, self._axis, devices = mesh, axis, mesh.shape[axis]
        try:
            self._shard = HeadShard(op, 0, devices)
        except InputError as error:
            raise InputError(str(error).replace("`world`", "the size of `axis`")) from None
        whole, local = op.variant, self._shard.op.variant
        rows = local.kv_heads * (2 if local.layout is Layout.INTERLEAVED else 1)
        # One KV head is held by every device. More must be cut between a cache's 32-bit words.
        self._kv_axis = axis if whole.kv_heads > 1 else None
        splits_words = local.fused and devices > 1 and rows % local.cache_shape[2]
        if self._kv_axis and (whole.kv_heads % devices or splits_words):
            expected = (
                f"devices that share out the {whole.kv_heads} KV heads in whole rows of a cache"
            )
            raise wrong("axis", expected, f"{devices} devices", "repeat KV heads, or use fewer")
        if self._kv_axis and devices > 1 and whole.is_planar:
            got = "a planar one, whose pages mix the KV heads' bytes"
            raise wrong("op", "a cache format that keeps each row together", got)
        # Where to allocate a paged cache, so that no call moves it.
        self.cache_sharding = NamedSharding(mesh, _spec(None, None, self._kv_axis))
        self._attend = jax.jit(self._sharded_attend, static_argnums=0)
        self._append = jax.jit(self._sharded_append, donate_argnums=1)

    def __call__(
        self,
        /,
        q: Any,
        k_cache: Any,
        v_cache: Any,
        cu_q_lens: Any,
        kv_lens: Any,
        block_table: Any = None,
        **keywords: Any,
    ) -> Any:
        keywords = {name: value for name, value in keywords.items() if value is not None}
        for name in "plan", "out", "check":
            if keywords.pop(name, False) is not False:
                raise wrong(name, "no such keyword on a mesh", "one")
        _require_heads("q", q, 1, self._shard.whole.heads)
        self._require_caches(k_cache, v_cache, 1 if block_table is None else 2)
        static = tuple((name, keywords.pop(name)) for name in _STATIC if name in keywords)
        batch = cu_q_lens, kv_lens, block_table
        return self._attend(static, q, (k_cache, v_cache), batch, keywords)

    def append(
        self,
        k: Any,
        v: Any,
        k_cache: Any,
        v_cache: Any,
        slots: Any,
        k_scale: Any = None,
        v_scale: Any = None,
    ) -> Any:
        """The caches are donated: go on with those that are returned."""
        for name, value in [("k", k)] if v is None else [("k", k), ("v", v)]:
            _require_heads(name, value, 1, self._shard.whole.kv_heads)
        self._require_caches(k_cache, v_cache, 2)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
        return self._append((k, v), (k_cache, v_cache), slots, scales)

    def _require_caches(self, k_cache: Any, v_cache: Any, axis: int) -> None:
        size = self._shard.whole.cache_shape[1]
        _require_heads("k_cache", k_cache, axis, size)
        if v_cache is not None:
            _require_heads("v_cache", v_cache, axis, size)

    def _sharded_attend(
        self, static: Any, q: Any, caches: Any, batch: Any, keywords: dict[str, Any]
    ) -> Any:
        def attend(q: Any, caches: Any, batch: Any, keywords: dict[str, Any]) -> Any:
            return self._shard.op(q, *caches, *batch, **keywords, **dict(static))

        rows = _spec(None, self._axis)
        cache = _spec(None, self._kv_axis) if batch[2] is None else self.cache_sharding.spec
        results = (rows, _spec(self._axis)) if dict(static).get("return_lse") else rows
        given = (q, rows), (caches, cache), (batch, _spec()), self._with_specs(keywords)
        return self._map(attend, given, results)

    def _sharded_append(self, new: Any, caches: Any, slots: Any, scales: dict[str, Any]) -> Any:
        def append(new: Any, caches: Any, slots: Any, scales: dict[str, Any]) -> Any:
            return self._shard.op.append(new[0], new[1], caches[0], caches[1], slots, **scales)

        rows, cache = _spec(None, self._kv_axis), self.cache_sharding.spec
        given = (new, rows), (caches, cache), (slots, _spec()), self._with_specs(scales)
        return self._map(append, given, cache)

    def _with_specs(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        along = {"h": self._axis, "g": self._kv_axis, None: None}
        found = self._shard.by_axis(keywords)
        return (
            {name: value for name, (value, _) in found.items()},
            {name: _spec(*(along[head] for head in heads)) for name, (_, heads) in found.items()},
        )

    def _map(self, function: Any, given: tuple[tuple[Any, Any], ...], results: Any) -> Any:
        values, specs = zip(*given, strict=True)
        # A mesh with explicit axes moves no argument by itself.
        places = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), specs)
        # Pallas does not say over which axes a kernel's results vary.
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=results, check_vma=False
        )
        return mapped(*jax.device_put(values, places))


def _require_heads(name: str, value: Any, axis: int, size: int) -> None:
    if not is_jax_array(value) or value.ndim <= axis or value.shape[axis] != size:
        raise wrong(name, f"a JAX array of size {size} along axis {axis}", describe(value))
