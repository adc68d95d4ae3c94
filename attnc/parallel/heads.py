"""One device's share of an op's heads."""

from typing import Any

from attnc.call import loading
from attnc.call.op import Op
from attnc.call.tracing import keyed_target
from attnc.call.wording import describe, integer, wrong
from attnc.parallel.axes import head_axes

_SCALES = "k_scale", "v_scale"


class HeadShard:
    """Part `rank` of `world`. With more parts than KV heads, each KV head is held by several."""

    def __init__(self, op: Op, rank: int, world: int) -> None:
        if not isinstance(op, Op) or op.variant.is_indexer:
            raise wrong("op", "an attention op", describe(op))
        whole = self.whole = op.variant
        rank, world = place(rank, world)
        if whole.heads % world or (whole.kv_heads % world and world % whole.kv_heads):
            expected = (
                f"a divisor of heads={whole.heads} that is a divisor or a multiple of "
                f"kv_heads={whole.kv_heads}"
            )
            raise wrong("world", expected, str(world))
        heads, kv_heads = whole.heads // world, max(whole.kv_heads // world, 1)
        first = rank * heads
        # The part of `q` and of the result, and the part of the keys and values.
        self.heads = slice(first, first + heads)
        self.kv_heads = slice(first // whole.group, first // whole.group + kv_heads)
        spec, target = op.identity
        self.op = loading.from_listing(spec, keyed_target(target), heads=heads, kv_heads=kv_heads)
        self._axes = head_axes(whole, self.op.variant)
        self._unread = {each.name for each in whole.inputs} - set(self._axes)

    def keywords(self, /, **whole: Any) -> dict[str, Any]:
        """The whole op's keywords as `self.op` takes them: views of what has an entry a head."""
        parts = {"h": self.heads, "g": self.kv_heads}
        cut = {}
        for name, (value, heads) in self.by_axis(whole).items():
            index = tuple(slice(None) if head is None else parts[head] for head in heads)
            cut[name] = value[index] if any(heads) else value
        return cut

    def by_axis(self, keywords: dict[str, Any]) -> dict[str, tuple[Any, list[str | None]]]:
        """Each keyword that a call needs, with "h", "g" or None for each of its axes."""
        sizes = {"h": self.whole.heads, "g": self.whole.kv_heads}
        found = {}
        for name, value in keywords.items():
            shape, axes = getattr(value, "shape", ()), self._axes.get(name, {})
            if name in _SCALES and tuple(shape) not in ((), (1,)):
                axes = {0: "g"}
            for axis, head in axes.items():
                if axis >= len(shape) or shape[axis] != sizes[head]:
                    expected = f"all {sizes[head]} heads along axis {axis}"
                    raise wrong(name, expected, describe(value))
            if name not in self._unread:
                found[name] = value, [axes.get(axis) for axis in range(len(shape))]
        return found


def place(rank: object, world: object) -> tuple[int, int]:
    rank, world = integer("rank", rank, 0), integer("world", world, 1)
    if rank >= world:
        raise wrong("rank", f"an int below world={world}", str(rank))
    return rank, world
