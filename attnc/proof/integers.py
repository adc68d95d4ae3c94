"""Integer arithmetic in the form that z3 is quickest at.

Each term has a range, worked out here and not taken from the IR, and a wrap that it rules out is
not spelled. A quotient by a constant is a variable, with the cases in which it may differ from
others: left to itself, z3 tries values one by one.
"""

from collections.abc import Callable
from itertools import product

import z3

from attnc.codegen.ir.values import ANY_INT, Prim, Range
from attnc.dsl.ir import INT_MAX, INT_MIN, Type
from attnc.proof import terms
from attnc.proof.terms import Term

# A shift by a count of so few values is taken case by case.
_FEW_COUNTS = 8
# Cases cost by the pair.
_MOST_COMPARED = 12

_ARITHMETIC: dict[Prim, Callable[..., Term]] = {
    Prim.ADD: lambda x, y: x + y,
    Prim.SUB: lambda x, y: x - y,
    Prim.MUL: lambda x, y: x * y,
    Prim.NEG: lambda x: -x,
}


class Integers:
    def __init__(self, assume: Callable[..., None]) -> None:
        self._assume = assume
        # By a term's id. Each holds its term, because z3 reuses the id of one that is freed.
        self._ranges: dict[int, tuple[Range, Term]] = {}
        # By the divisor, and the id of a dividend, which the facts keep alive.
        self._quotients: dict[int, dict[int, Term]] = {}

    def range_of(self, x: Term) -> Range:
        if z3.is_int_value(x):
            return x.as_long(), x.as_long()
        return self._ranges.get(x.get_id(), (ANY_INT,))[0]

    def within(self, x: Term, lo: int, hi: int) -> Term:
        """`x`, which the facts keep in that range."""
        least, most = self.range_of(x)
        self._ranges[x.get_id()] = (max(lo, least), min(hi, most)), x
        return x

    def quotient(self, x: Term, n: int) -> Term:
        """Rounded down, of an i32 by a positive constant."""
        lo, hi = self.range_of(x)
        whole, rest = z3.IntVal(0), z3.IntVal(0)
        x = z3.simplify(x)
        for part in x.children() if z3.is_add(x) else [x]:
            factor = part.arg(0) if z3.is_mul(part) and part.num_args() == 2 else part
            if z3.is_int_value(factor) and factor.as_long() % n == 0:
                whole += factor.as_long() // n * (1 if factor is part else part.arg(1))
            else:
                rest += part
        found = z3.simplify(whole + self._variable(z3.simplify(rest), n))
        return self.within(found, lo // n, hi // n)

    def remainder(self, x: Term, n: int) -> Term:
        return self.within(x - n * self.quotient(x, n), 0, n - 1)

    def _variable(self, x: Term, n: int) -> Term:
        if z3.is_int_value(x) or n == 1:
            return x / n
        alike = self._quotients.setdefault(n, {})
        if x.get_id() not in alike:
            new = z3.FreshInt("quotient")
            self._assume(n * new <= x, x <= n * new + n - 1)
            for other in list(alike.values())[:_MOST_COMPARED]:
                apart = new - other
                self._assume(*(z3.Or(apart <= by, apart >= by + 1) for by in range(-2, 2)))
            for m, others in self._quotients.items():
                if x.get_id() in others and (n % m == 0 or m % n == 0):
                    (small, fine), (large, coarse) = sorted({n: new, m: others[x.get_id()]}.items())
                    ratio = large // small
                    self._assume(ratio * coarse <= fine, fine <= ratio * coarse + ratio - 1)
            alike[x.get_id()] = new
        return alike[x.get_id()]

    def apply(self, prim: Prim, args: list[Term]) -> Term | None:
        """Of a primitive that gives an int. None if there is no better form than the plain one."""
        x, y = args[0], args[-1]
        if prim in (Prim.MIN, Prim.MAX, Prim.SELECT):
            pick = {Prim.MIN: (min, min), Prim.MAX: (max, max)}.get(prim, (min, max))
            ends = zip(*map(self.range_of, args[-2:]), strict=True)
            lo, hi = (choose(end) for choose, end in zip(pick, ends, strict=True))
            return self.within(terms.combine(prim, Type.I32, args), lo, hi)
        n = y.as_long() if z3.is_int_value(y) else None
        if prim in _ARITHMETIC and (prim is not Prim.MUL or n is not None):
            corners = [_ARITHMETIC[prim](*each) for each in product(*map(self.range_of, args))]
            if min(corners) < INT_MIN or max(corners) > INT_MAX:
                return None
            return self.within(_ARITHMETIC[prim](*args), min(corners), max(corners))
        if n is None:
            return self._shifted(x, y) if prim is Prim.SHR else None
        if prim is Prim.SHR:
            return self.quotient(x, 2**n)
        if prim is Prim.BITAND and n >= 0 and n & (n + 1) == 0:
            return self.remainder(x, n + 1)
        if prim not in (Prim.QUOT, Prim.REM) or n <= 0:
            return None
        (lo, hi), quotient, rest = self.range_of(x), self.quotient(x, n), self.remainder(x, n)
        if lo >= 0:
            return quotient if prim is Prim.QUOT else rest
        up = z3.And(x < 0, rest > 0)
        if prim is Prim.QUOT:
            return self.within(z3.If(up, quotient + 1, quotient), lo // n, hi // n + 1)
        return self.within(z3.If(up, rest - n, rest), 1 - n, n - 1)

    def _shifted(self, x: Term, count: Term) -> Term | None:
        lo, hi = self.range_of(count)
        if lo < 0 or hi >= min(lo + _FEW_COUNTS, 32):
            return None
        shifted = self.quotient(x, 2**lo)
        for n in range(lo + 1, hi + 1):
            shifted = self.apply(Prim.SELECT, [count == n, self.quotient(x, 2**n), shifted])
        return shifted
