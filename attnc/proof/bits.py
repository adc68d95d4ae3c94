"""Claims about a row's bits. z3 is slow at words, so one bit is followed through them."""

from collections.abc import Iterator
from functools import partial

import z3

from attnc.codegen.ir.values import Prim, Value
from attnc.codegen.mask.runs import RUN
from attnc.codegen.work.machine import MOST
from attnc.dsl.ir import INT_MAX
from attnc.proof.claim import Claim
from attnc.proof.stages import Stages
from attnc.proof.summaries import is_seen_by_summaries
from attnc.proof.terms import Term
from attnc.proof.tile import Tile

_LOGIC = {Prim.BITAND: z3.And, Prim.BITOR: z3.Or, Prim.BITXOR: z3.Xor}


def _repeats(word: Value) -> int | None:
    """n, if this is a word of n bits times the constant that copies it to every n-th place."""
    if word.prim is not Prim.MUL or not word.args[1].is_const or word.args[0].lo < 0:
        return None
    n = max(word.args[0].hi.bit_length(), 1)
    return n if word.args[1].lo % 2**RUN == sum(1 << at for at in range(0, RUN, n)) else None


class _Bits:
    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self._known: dict[tuple[Value, int], tuple[Term, Term]] = {}

    def of(self, word: Value, place: Term) -> Term:
        """Whether that bit, from 0 to 31, is set."""
        key = word, place.get_id()
        if key not in self._known:
            self._known[key] = self._derive(word, place), place  # which keeps its id its own
        return self._known[key][0]

    def _derive(self, word: Value, place: Term) -> Term:
        if word.is_const:
            if word.lo in (0, -1):
                return z3.BoolVal(word.lo == -1)
            return z3.Or(*(place == n for n in range(RUN) if word.lo >> n & 1))
        if word.prim in _LOGIC:
            return _LOGIC[word.prim](*(self.of(arg, place) for arg in word.args))
        if word.prim is Prim.SELECT:
            test, *arms = word.args
            return z3.If(self._tile.value(test), *(self.of(arm, place) for arm in arms))
        if word.prim is Prim.SHL and word.args[0].range == (-1, -1):
            return place >= self._tile.value(word.args[1])
        if period := _repeats(word):
            return self.of(word.args[0], place % period)
        term = self._tile.value(word)
        return z3.Or(*(z3.And(place == n, term / 2**n % 2 == 1) for n in range(RUN)))


def _stands_for_all(name: Term, fact: Term, place: Term) -> Term:
    return name == z3.And(*(z3.substitute(fact, (place, z3.IntVal(n))) for n in range(RUN)))


def of_bits(stages: Stages) -> Iterator[Claim]:
    """A mask that is all intervals has `row_intervals`, or is asked key by key."""
    for stride, function in stages.row_bits.items() if stages.search or stages.tile_test else ():
        tile = Tile(stages.variant, stages.along)
        seen, bits = is_seen_by_summaries(stages, tile), _Bits(tile)
        first, place = (
            tile.unknown("k_first", 0, INT_MAX - RUN * stride),
            tile.unknown("bit", 0, RUN - 1),
        )
        # A call refuses more, so `q - k` cannot wrap where a run passes its request's end.
        tile.assume(tile.names["q_len"] <= MOST)
        tile.assume(tile.index == first + stride * place)
        is_set, decided = bits.of(function.results["bits"], place), function.results["decided"]
        if decided.prim is Prim.EQ:
            # That this one bit is the same in both words is enough, unless there is a fault.
            same = bits.of(decided.args[0], place) == bits.of(decided.args[1], place)
            is_decided = z3.FreshBool()
            tile.assume(z3.Implies(is_decided, same))
            tile.definitions.append(partial(_stands_for_all, is_decided, same, place))
        else:
            is_decided = tile.value(decided)
        whose = "a row's bits" if stride == 1 else "a row's strided bits"
        yield Claim(f"{whose} hold every key it sees", tile, z3.Implies(seen, is_set))
        exact = z3.Implies(z3.And(is_decided, is_set), seen)
        yield Claim(f"{whose}, once decided, hold no other key", tile, exact)
