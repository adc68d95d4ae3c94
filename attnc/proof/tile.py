"""Any tile of any request, as z3 sees it: the IR's functions on unknown lengths, rows and inputs.

A tile may have any number of rows. One of them is named, and each reduction over rows names one
more, at which it takes its value. So a model of the facts is a real tile: the one of those rows.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import z3

from attnc.codegen.ir.expressions import Along, input_name
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Axis, Prim, Value, ordered
from attnc.dsl.ir import INT_MAX, Input, Type, Variant
from attnc.proof import ranks, terms
from attnc.proof.integers import Integers
from attnc.proof.terms import SORTS, Term

Names = Mapping[str, Term]

# How each reduction takes in one more value.
_FOLDS = {
    Prim.ROW_MIN: Prim.MIN,
    Prim.ROW_MAX: Prim.MAX,
    Prim.ROW_ANY: Prim.OR,
    Prim.ROW_ALL: Prim.AND,
}
# A longer scan is known only by its samples beside the key in question, and at its extreme.
_LONGEST_UNROLLED = 16
# Up to this length it is spelled out when that is not enough, so that a model is real.
_LONGEST_DEFINED = 32
_STEP = "step of a scan"


class Tile:
    def __init__(self, variant: Variant, along: Along = "k", only_orders: bool = False) -> None:
        """With `only_orders`, floats will only be put in order, whatever the mask does to them."""
        self._variant, self._along = variant, along
        self._has_ranks = only_orders or ranks.suit(variant.mask)
        self._facts: list[Term] = []
        self._reductions: list[tuple[Value, Names, Term]] = []
        self._terms: dict[tuple[Value, tuple[int, ...]], Term] = {}
        self._params: dict[Value, list[str]] = {}
        # Kept alive, because z3 reuses the id of a term that is freed.
        self._given: list[Names] = []
        # Each table, whether the indices are inside it, the indices, and the element there.
        self.reads: list[tuple[Input, Term, list[Term], Term]] = []
        # The words of summaries, each with the type of its table.
        self.summarised: Mapping[Input, Type] = {}
        # What stood in for something that z3 lacks. A model may then be no real counterexample.
        self.approximations: set[str] = set()
        # What the functions that `facts` only sketches are. With these, a model is real.
        self.definitions: list[Callable[[], Term]] = []
        self.integers = Integers(self.assume)

        self._unknowns: list[str] = []
        self.names: dict[str, Term] = {}
        walked = "k" if along == "k" else "token"
        for name in "r", "g", "q_len", "kv_len", "k_start", "k_stop", "first_token", walked:
            self.names[name] = self._between(name, 0, INT_MAX - (name in ("r", walked)))
        for input in variant.read_inputs:
            self._declare(input)
        n = self.names
        self.index = n[walked]
        self.assume(n["g"] < variant.kv_heads)
        self.assume(n["k_stop"] <= n["kv_len" if along == "k" else "q_len"])
        self.assume(n["first_token"] + n["q_len"] <= INT_MAX)
        self._rows: list[Names] = []
        if along == "q":
            self.names |= self._query(self.index, z3.Int("head"))
        self.names |= self.new_row()

    def assume(self, *facts: Term) -> None:
        self._facts += facts

    def unknown(self, name: str, lo: int = 0, hi: int = INT_MAX) -> Term:
        """One more int that functions may read, and that a counterexample shows."""
        self._unknowns.append(name)
        self.names[name] = self._between(name, lo, hi)
        return self.names[name]

    def call(self, function: Function, **given: Term) -> dict[str, Term]:
        names = self._with(self.names, given)
        return {name: self._term(value, names) for name, value in function.results.items()}

    def value(self, value: Value, **given: Term) -> Term:
        return self._term(value, self._with(self.names, given))

    def sort(self, type: Type) -> z3.SortRef:
        return SORTS[Type.I32 if self._is_ranked(type) else type]

    def constant(self, type: Type, data: Any) -> Term:
        return z3.IntVal(ranks.of(data)) if self._is_ranked(type) else terms.CONSTANT[type](data)

    def extremes(self, function: Function) -> Names:
        """As `call`, but each is at first only a bound on the named row, in its declared range."""
        found = {}
        for name, value in function.results.items():
            found[name] = self._any(z3.Const(name, self.sort(value.type)), value.type)
            if value.type is Type.I32:
                found[name] = self._between(name, *value.range)
            fold = _FOLDS.get(value.prim)
            if fold:
                self.assume(
                    self._takes_in(fold, value.type, found[name], self.value(value.args[0]))
                )
            else:
                self.assume(found[name] == self.value(value))
        self.definitions.append(
            lambda: z3.And(*(found[name] == x for name, x in self.call(function).items()))
        )
        return found

    def facts(self) -> list[Term]:
        """Ask last: each reduction is bounded by every row that has been named by then."""
        done = 0, 0
        while done != (now := (len(self._reductions), len(self._rows))):
            done = now
            for value, names, result in list(self._reductions):
                for row in list(self._rows):
                    own = self._term(value.args[0], self._with(names, row))
                    self.assume(self._takes_in(_FOLDS[value.prim], value.type, result, own))
        return self._facts

    def describe(self, model: z3.ModelRef) -> Iterator[str]:
        def shown(term: Term, type: Type = Type.I32) -> str:
            value = model.eval(term, model_completion=True)
            if self._is_ranked(type):
                return str(ranks.number(value.as_long()))
            is_number = z3.is_fp(value) and value.isNormal()
            return str(z3.simplify(z3.fpToReal(value)) if is_number else value)

        def listed(names: Names, *chosen: str) -> str:
            return ", ".join(f"{name} = {shown(names[name])}" for name in chosen)

        yield f"key:     {listed(self.names, 'k', *self._unknowns)}"
        yield f"row:     {listed(self.names, 'q', 'h', 't')}"
        rows = dict.fromkeys(listed(row, *row) for row in self._rows)
        yield from (f"beside:  {row}" for row in list(rows)[1:])
        yield f"request: {listed(self.names, 'r', 'q_len', 'kv_len', 'k_start', 'k_stop')}"
        inputs = [
            f"{input.name} = {shown(self.names[input_name(input)], input.type)}"
            for input in self._variant.read_inputs
            if not input.dims
        ]
        inputs += (
            f"{input.name}[{', '.join(map(shown, indices))}] = {shown(element, input.type)}"
            for input, inside, indices, element in self.reads
            if input not in self.summarised and shown(inside) == "True"
        )
        if inputs:
            yield f"inputs:  {', '.join(dict.fromkeys(inputs))}"

    def _declare(self, input: Input) -> None:
        if not input.dims:
            scalar = z3.Const(input_name(input), self.sort(input.type))
            self.names[input_name(input)] = self._any(scalar, input.type)
        for name in (input_name(input, f"len{axis}") for axis in range(len(input.dims))):
            self.names[name] = self._between(name, 0, INT_MAX)

    def _is_ranked(self, type: Type) -> bool:
        return self._has_ranks and type is Type.F32

    def _any(self, term: Term, type: Type) -> Term:
        if type is Type.I32:
            self.assume(terms.is_an_i32(term))
        elif self._is_ranked(type):
            self.assume(term >= -ranks.INFINITY, term <= ranks.NAN)
        return term

    def _between(self, name: str, lo: int, hi: int) -> Term:
        self.assume(z3.Int(name) >= lo, z3.Int(name) <= hi)
        return self.integers.within(z3.Int(name), lo, hi)

    def new_row(self) -> Names:
        token, head, k = (z3.Int(f"{name}{len(self._rows)}") for name in ("token", "head", "k"))
        if self._along == "k":
            self.assume(token >= 0, token < self.names["q_len"])
        else:
            self.assume(k >= 0, k < self.names["kv_len"], self.names["q_len"] > 0)
        self._rows.append(self._query(token, head) if self._along == "k" else {"k": k})
        return self._rows[-1]

    def _query(self, token: Term, head: Term) -> Names:
        n, group = self.names, self._variant.group
        self.assume(head >= 0, head < group)
        return {
            "q": n["kv_len"] - n["q_len"] + token,
            "h": n["g"] * group + head,
            "t": n["first_token"] + token,
        }

    def _with(self, names: Names, more: Names) -> Names:
        self._given.append({**names, **more})
        return self._given[-1]

    def _term(self, root: Value, names: Names) -> Term:
        key = root, tuple(names[name].get_id() for name in self._params_of(root))
        if key not in self._terms:
            self._terms[key] = self._build(root, names)
        return self._terms[key]

    def _params_of(self, root: Value) -> list[str]:
        """The names that a value depends on."""
        for value in [] if root in self._params else ordered(root):
            own = [str(value.data)] if value.prim is Prim.PARAM else []
            found = {*own, *(name for arg in value.args for name in self._params[arg])}
            found -= set(self._rows[0]) if value.prim in _FOLDS else set()
            found = found | {_STEP} if Axis.STEP in value.axes else found - {_STEP}
            self._params[value] = sorted(found)
        return self._params[root]

    def _build(self, value: Value, names: Names) -> Term:
        if value.is_const:
            return self.constant(value.type, value.data)
        if value.prim in (Prim.PARAM, Prim.STEP):
            return names[str(value.data or _STEP)]
        if value.prim in _FOLDS:
            result = self._term(value.args[0], self._with(names, self.new_row()))
            self._reductions.append((value, names, result))
            return result
        if value.prim is Prim.SCAN:
            return self._scan(value, names)
        args = [self._term(arg, names) for arg in value.args]
        if isinstance(value.data, Input):
            return self.read(value.data, args[0], args[1:])
        return self.apply(value.prim, args, value.type, value.args[0].type)

    def apply(
        self, prim: Prim, args: list[Term], gives: Type = Type.I32, takes: Type = Type.I32
    ) -> Term:
        if self._is_ranked(takes) or self._is_ranked(gives):
            term = ranks.OPERATORS[prim](*args) if prim in ranks.OPERATORS else None
        else:
            term = terms.combine(prim, takes, args)
        if term is None:
            self.approximations.add(f"`{prim.name.lower()}` of a float")
            return z3.Function(prim.name, *(arg.sort() for arg in args), self.sort(gives))(*args)
        if all(map(z3.is_int_value, args)):
            return z3.simplify(term)
        on_ints = gives is Type.I32 and takes is not Type.F32
        if on_ints and (better := self.integers.apply(prim, args)) is not None:
            return better
        if sketched := terms.sketch(prim, takes, args):
            self.assume(sketched[1])
            self.definitions.append(lambda: sketched[0] == term)
            return sketched[0]
        return term

    def read(self, input: Input, inside: Term, indices: list[Term]) -> Term:
        sorts = (*[z3.IntSort()] * len(indices), self.sort(input.type))
        element = z3.Function(input_name(input), *sorts)(*indices)
        self.reads.append((input, inside, indices, element))
        if self.summarised.get(input) is Type.F32:  # no word is NaN
            self.assume(self.apply(Prim.EQ, [element, element], Type.BOOL, Type.F32))
        elif self.summarised.get(input) is Type.BOOL:
            self.assume(element >= 0, element <= 1)
        return z3.If(inside, self._any(element, input.type), self.constant(input.type, 0))

    def _scan(self, value: Value, names: Names) -> Term:
        fold = value.data
        assert isinstance(fold, Prim)
        first, steps = (self._term(arg, names) for arg in value.args[:2])

        def sample(step: Term) -> Term:
            return self._term(value.args[2], self._with(names, {_STEP: step}))

        def unrolled() -> Term:
            result = first
            for step in range(1, steps.as_long() + 1):
                result = self.apply(fold, [result, sample(z3.IntVal(step))], value.type, value.type)
            return result

        length = steps.as_long() if z3.is_int_value(steps) else INT_MAX
        if length <= _LONGEST_UNROLLED:
            return unrolled()
        extreme = z3.FreshInt("step")
        result = z3.If(z3.And(extreme >= 1, extreme <= steps), sample(extreme), first)
        if length <= _LONGEST_DEFINED:
            self.definitions.append(lambda: result == unrolled())
        else:
            self.approximations.add("a long scan of a table")
        self.assume(self._takes_in(fold, value.type, result, first))
        near = self.integers.quotient(self.index - names["k_first"], _stride(value.args[2]))
        for step in near, near + 1:
            taken = self._takes_in(fold, value.type, result, sample(step))
            self.assume(z3.Implies(z3.And(step >= 1, step <= steps), taken))
        return result

    def _takes_in(self, fold: Prim, type: Type, result: Term, part: Term) -> Term:
        if type is Type.I32:
            return result <= part if fold is Prim.MIN else part <= result
        return self.apply(fold, [result, part], type, type) == result


def _stride(body: Value) -> int:
    """How far apart a scan's samples lie. A wrong answer could only leave a claim undecided."""
    products = (v for v in ordered(body) if v.prim is Prim.MUL and v.args[0].prim is Prim.STEP)
    return max((product.args[1].lo for product in products), default=1)
