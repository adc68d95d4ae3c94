"""The memory of a plan, and that which a call writes: parts and counters."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.codegen.work import Work
from attnc.dsl.errors import InputError
from attnc.dsl.ir import Variant
from attnc.targets.cuda import prefixes
from attnc.targets.cuda.tiles import Limits, Tiles, round_up

# Clearing a counter costs a graph one more node, so a plan brings some that are clear already.
_BANKS = 8


class Room(NamedTuple):
    """Sizes are in words."""

    plan: int
    scratch: int
    counters: int
    parts: int
    # Whether only teams split, which merge for themselves. Then a call is one launch.
    lean: bool
    # Whether it has room for shared prefixes, which only the kernels built for them may be given.
    shares: bool = False


class Sizes:
    def __init__(self, variant: Variant, tiles: Tiles, blocks: int) -> None:
        work = lower(variant).work
        assert isinstance(work, Work)
        self._layout, self._room = on_host(work.layout), on_host(work.room)
        self._variant, self._part_words = variant, work.part_words
        self._sharing = prefixes.sharing_of(variant, tiles)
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
        words = self._layout(requests=requests)[-1]
        return Room(words, parts * self._part_words, self._counters(parts), parts, lean)

    def sharing_room(self, tokens: int, requests: int, max_q_len: int | None) -> Room:
        room = self.room(tokens, requests, 0, max_q_len)
        if not self._sharing or not 1 < requests <= self._sharing.most_requests:
            return room
        sizes = on_host(self._sharing.room)(tokens=tokens, requests=requests, **self._machine)
        parts = room.parts + sizes[-1]
        words = room.plan + prefixes.plan_words(*sizes[:2])
        return Room(words, parts * self._part_words, self._counters(parts), parts, room.lean, True)

    def _counters(self, parts: int) -> int:
        return round_up(Limits.queue_counters + parts * self._variant.kv_heads, 32)


class Plan:
    """Calls only read the plan itself. Each place, a stream or a capture of one, counts apart.

    A call keeps nothing that it allocates, which torch's trees of graphs would refuse.
    """

    def __init__(self, like: Tensor, room: Room, splits: int, place: Hashable) -> None:
        self.room, self.splits = room, splits
        # A plan that is made in a capture is cleared only as that graph runs.
        is_captured = isinstance(place, tuple)
        end = room.plan + room.counters * (1 if is_captured else _BANKS)
        # An engine keeps a plan for each size of batch, and sharing takes much scratch.
        has_scratch = not (is_captured or room.shares)
        self.memory = like.new_empty(end + (room.scratch if has_scratch else 0))
        self.memory[:end].zero_()
        self.address = start = self.memory.data_ptr()
        self._clear = [start + 4 * at for at in range(room.plan, end, room.counters)]
        # By place, the addresses of its counters and of any scratch of its own.
        self._banks = {place: (self._clear.pop(), start + 4 * end if has_scratch else 0)}

    def written(self, place: Hashable, held: list[Tensor]) -> tuple[int, int]:
        counters, scratch = self._banks.get(place, (0, 0))
        if not counters and self._clear:
            counters, scratch = self._banks[place] = self._clear.pop(), 0
        if not counters:
            held.append(self.memory.new_zeros(self.room.counters))
            counters = held[-1].data_ptr()
        if not scratch:
            held.append(self.memory.new_empty(self.room.scratch))
            scratch = held[-1].data_ptr()
        return counters, scratch
