"""The memory of a plan, and that which a call writes: parts and counters."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from attnc.codegen.lower import lower
from attnc.codegen.python_forms import on_host
from attnc.codegen.work import Work
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.targets.cuda.tiles import Limits, Tiles

# Clearing a counter costs a graph one more node, so a plan brings some that are clear already.
_BANKS = 4


class Room(NamedTuple):
    """Sizes are in words."""

    plan: int
    scratch: int
    counters: int
    parts: int
    # Whether only teams split, which merge for themselves. Then a call is one launch.
    lean: bool


class Sizes:
    def __init__(self, variant: Variant, tiles: Tiles, blocks: int) -> None:
        work = lower(variant).work
        assert isinstance(work, Work)
        self._layout, self._room = on_host(work.layout), on_host(work.room)
        self._variant, self._part_words = variant, work.part_words
        self._machine = tiles.machine(variant, blocks)
        may_be_lean = tiles.team_keys and not variant.batch_invariant
        self._lean_tokens = self._machine["short_tokens"] if may_be_lean else 0

    def room(self, tokens: int, requests: int, splits: int, max_q_len: int | None) -> Room:
        fits, parts, *_ = self._room(
            tokens=tokens, requests=requests, forced=splits, **self._machine
        )
        if not fits:
            got = f"{tokens} tokens" + (f" in {splits} splits" if splits else "")
            raise InputError(f"`q`: expected tokens times heads under 2**31, got {got}")
        lean = not splits and (max_q_len or max(tokens - requests + 1, 1)) <= self._lean_tokens
        counters = Limits.queue_counters + parts * self._variant.kv_heads
        words = self._layout(requests=requests)[-1]
        return Room(words, parts * self._part_words, counters, parts, lean)


@dataclass(slots=True)
class Plan:
    """Calls only read it. Each stream, and each capture of one, has counters of its own."""

    memory: Tensor
    room: Room
    splits: int
    _clear: list[Tensor]
    _banks: dict[Hashable, tuple[Tensor, Tensor | None]] = field(default_factory=dict)

    @classmethod
    def new(cls, like: Tensor, room: Room, splits: int, place: Hashable, captured: bool) -> "Plan":
        """A plan that is made in a capture is cleared only as that graph runs."""
        count = 1 if captured else _BANKS
        memory = like.new_zeros(room.plan + count * room.counters)
        plan = cls(memory, room, splits, list(memory[room.plan :].split(room.counters)))
        if captured:
            plan._banks[place] = plan._clear.pop(), None
        return plan

    def written(self, place: Hashable, captured: bool) -> tuple[Tensor, Tensor]:
        """Counters and scratch. A graph's scratch goes back to its pool after each call."""
        if place not in self._banks:
            room, memory = self.room, self.memory
            counters = self._clear.pop() if self._clear else memory.new_zeros(room.counters)
            self._banks[place] = counters, None if captured else memory.new_empty(room.scratch)
        counters, scratch = self._banks[place]
        return counters, self.memory.new_empty(self.room.scratch) if scratch is None else scratch
