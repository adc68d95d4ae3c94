"""Any tile of any request, as z3 sees it: the IR's functions on unknown lengths, rows and inputs.

A tile may have any number of rows. One of them is named, and each reduction over rows names one
more, at which it takes its value. So a model of the facts is a real tile: the one of those rows.
"""

from collections.abc import Iterator, Mapping

import z3

from attnc.codegen.ir.expressions import input_name
from attnc.codegen.ir.statements import Function
from attnc.codegen.ir.values import Axis, Prim, Value, ordered
from attnc.dsl.ir import INT_MAX, Input, Type, Variant
from attnc.proof import terms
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
_STEP = "step of a scan"


class Tile:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._facts: list[Term] = []
        self._reductions: list[tuple[Value, Names, Term]] = []
        self._terms: dict[tuple[Value, tuple[int, ...]], Term] = {}
        self._params: dict[Value, list[str]] = {}
        # Kept alive, because z3 reuses the id of a term that is freed.
        self._given: list[Names] = []
        self._reads: list[tuple[Input, Term, list[Term], Term]] = []
        # What stood in for something that z3 lacks. A model may then be no real counterexample.
        self.approximations: set[str] = set()
        # What the functions that `facts` only sketches are. With these, a model is real.
        self.definitions: list[Term] = []

        self._unknowns: list[str] = []
        self.names: dict[str, Term] = {}
        for name in "r", "g", "q_len", "kv_len", "k_start", "k_stop", "k":
            self.names[name] = z3.Int(name)
            self.assume(self.names[name] >= 0, self.names[name] <= INT_MAX)
        for input in variant.read_inputs:
            self._declare(input)
        n = self.names
        self._first_token = z3.Int("first_token")
        self.assume(n["r"] < INT_MAX, n["k"] < INT_MAX, n["g"] < variant.kv_heads)
        self.assume(n["k_stop"] <= n["kv_len"])
        self.assume(self._first_token >= 0, self._first_token + n["q_len"] <= INT_MAX)
        self._rows: list[Names] = []
        self.names |= self.new_row()

    def assume(self, *facts: Term) -> None:
        self._facts += facts

    def unknown(self, name: str) -> Term:
        """One more int that functions may read, and that a counterexample shows."""
        self._unknowns.append(name)
        self.names[name] = z3.Int(name)
        return self.names[name]

    def call(self, function: Function, **given: Term) -> dict[str, Term]:
        names = self._with(self.names, given)
        return {name: self._term(value, names) for name, value in function.results.items()}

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
        def shown(term: Term) -> str:
            value = model.eval(term, model_completion=True)
            is_number = z3.is_fp(value) and value.isNormal()
            return str(z3.simplify(z3.fpToReal(value)) if is_number else value)

        def listed(names: Names, *chosen: str) -> str:
            return ", ".join(f"{name} = {shown(names[name])}" for name in chosen)

        yield f"key:     {listed(self.names, 'k', *self._unknowns)}"
        yield f"row:     {listed(self.names, 'q', 'h', 't')}"
        rows = dict.fromkeys(listed(row, "q", "h", "t") for row in self._rows)
        yield from (f"beside:  {row}" for row in list(rows)[1:])
        yield f"request: {listed(self.names, 'r', 'q_len', 'kv_len', 'k_start', 'k_stop')}"
        inputs = [
            f"{input.name} = {shown(self.names[input_name(input)])}"
            for input in self._variant.read_inputs
            if not input.dims
        ]
        inputs += (
            f"{input.name}[{', '.join(map(shown, indices))}] = {shown(element)}"
            for input, inside, indices, element in self._reads
            if shown(inside) == "True"
        )
        if inputs:
            yield f"inputs:  {', '.join(dict.fromkeys(inputs))}"

    def _declare(self, input: Input) -> None:
        if not input.dims:
            scalar = self.names[input_name(input)] = z3.Const(input_name(input), SORTS[input.type])
            self.assume(terms.is_an_i32(scalar) if input.type is Type.I32 else True)
        for name in (input_name(input, f"len{axis}") for axis in range(len(input.dims))):
            size = self.names[name] = z3.Int(name)
            self.assume(size >= 0, size <= INT_MAX)

    def new_row(self) -> Names:
        n, group = self.names, self._variant.group
        token, head = (z3.Int(f"{name}{len(self._rows)}") for name in ("token", "head"))
        self.assume(token >= 0, token < n["q_len"], head >= 0, head < group)
        row = {
            "q": n["kv_len"] - n["q_len"] + token,
            "h": n["g"] * group + head,
            "t": self._first_token + token,
        }
        self._rows.append(row)
        return row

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
            found -= set() if Axis.ROW in value.axes else {"q", "h", "t"}
            found = found | {_STEP} if Axis.STEP in value.axes else found - {_STEP}
            self._params[value] = sorted(found)
        return self._params[root]

    def _build(self, value: Value, names: Names) -> Term:
        if value.is_const:
            return terms.CONSTANT[value.type](value.data)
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
            return self._read(value.data, args[0], args[1:])
        term = terms.combine(value.prim, value.args[0].type, args)
        if term is None:
            self.approximations.add(f"`{value.prim.name.lower()}` of a float")
            sorts = (SORTS[each.type] for each in (*value.args, value))
            return z3.Function(value.prim.name, *sorts)(*args)
        if sketched := terms.sketch(value.prim, value.args[0].type, args):
            self.assume(sketched[1])
            self.definitions.append(sketched[0] == term)
            return sketched[0]
        return z3.simplify(term) if all(map(z3.is_int_value, args)) else term

    def _read(self, input: Input, inside: Term, indices: list[Term]) -> Term:
        sorts = (*[z3.IntSort()] * len(indices), SORTS[input.type])
        element = z3.Function(input_name(input), *sorts)(*indices)
        self._reads.append((input, inside, indices, element))
        if input.type is Type.I32:
            self.assume(terms.is_an_i32(element))
        return z3.If(inside, element, terms.CONSTANT[input.type](0))

    def _scan(self, value: Value, names: Names) -> Term:
        assert isinstance(value.data, Prim)
        first, steps = (self._term(arg, names) for arg in value.args[:2])

        def sample(step: Term) -> Term:
            return self._term(value.args[2], self._with(names, {_STEP: step}))

        if z3.is_int_value(steps) and steps.as_long() <= _LONGEST_UNROLLED:
            for step in range(1, steps.as_long() + 1):
                first = terms.combine(value.data, value.type, [first, sample(z3.IntVal(step))])
            return first

        self.approximations.add("a long scan of a table")
        extreme = z3.FreshInt("step")
        result = z3.If(z3.And(extreme >= 1, extreme <= steps), sample(extreme), first)
        self.assume(self._takes_in(value.data, value.type, result, first))
        near = (names["k"] - names["k_first"]) / _stride(value.args[2])
        for step in near, near + 1:
            taken = self._takes_in(value.data, value.type, result, sample(step))
            self.assume(z3.Implies(z3.And(step >= 1, step <= steps), taken))
        return result

    def _takes_in(self, fold: Prim, type: Type, result: Term, part: Term) -> Term:
        return terms.combine(fold, type, [result, part]) == result


def _stride(body: Value) -> int:
    """How far apart a scan's samples lie. A wrong answer could only leave a claim undecided."""
    products = (v for v in ordered(body) if v.prim is Prim.MUL and v.args[0].prim is Prim.STEP)
    return max((product.args[1].lo for product in products), default=1)
