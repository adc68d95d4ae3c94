"""The statement IR: values put in order, as small functions that any dialect can print.

A function's parameters and results have names that are the same in all functions of a variant, so
a template can call one with the names that it got from another.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from attnc.codegen.ir.values import Axis, Prim, Value, ordered
from attnc.dsl.ir import Input, Type

# An expression with more operators than this is cut, to keep lines readable and printing shallow.
_LONGEST = 5

_DECISIONS = frozenset({Prim.LT, Prim.LE, Prim.EQ, Prim.NE, Prim.FLOOR, Prim.FLOORDIV, Prim.MOD})
_PRODUCTS = frozenset({Prim.MUL, Prim.MOD})
_LEAVES = frozenset({Prim.CONST, Prim.PARAM, Prim.STEP})


@dataclass(frozen=True)
class Let:
    """Binds a value. Later statements refer to it by this name."""

    name: str
    value: Value


@dataclass(frozen=True)
class Loop:
    """Evaluates scans that share their count and their body."""

    scans: tuple[Let, ...]
    body: tuple[Let, ...]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    summary: str
    params: tuple[Value, ...]
    tables: tuple[Input, ...]  # the tensor inputs that it reads
    body: tuple[Let | Loop, ...]
    results: Mapping[str, Value]
    feeds_decision: bool = False  # in another function, which takes the result

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(str(param.data) for param in self.params)

    @property
    def type(self) -> Type:
        """Of its only result."""
        (result,) = self.results.values()
        return result.type

    @property
    def values(self) -> list[Value]:
        return ordered(*self.results.values())

    @property
    def exact(self) -> bool:
        """Whether a float decides something, so that a multiply and an add must not fuse."""
        deciding = self.values if self.feeds_decision else decided(*self.results.values())
        return any(v.prim in _PRODUCTS and v.type is Type.F32 for v in deciding)


def decided(*roots: Value) -> set[Value]:
    """The decisions on floats beneath `roots`, and all that they are made from."""
    decisions = (v for v in ordered(*roots) if v.prim in _DECISIONS and v.args[0].type is Type.F32)
    return set(ordered(*decisions))


def function(name: str, summary: str, **results: Value) -> Function:
    values = ordered(*results.values())
    named = _needing_names(values, list(results.values()))
    fresh = (f"v{index}" for index in count())
    own_names = {value: result for result, value in reversed(results.items())}

    def let(value: Value) -> Let:
        return Let(own_names.get(value) or next(fresh), value)

    loops: dict[tuple[Value, ...], list[Value]] = {}
    for scan in (value for value in values if value.prim is Prim.SCAN):
        loops.setdefault(scan.args, []).append(scan)

    def statements() -> Iterator[Let | Loop]:
        scanned: set[Value] = set()
        for value in values:
            if value not in named or Axis.STEP in value.axes or value in scanned:
                continue
            if value.prim is not Prim.SCAN:
                yield let(value)
                continue
            scans = loops[value.args]
            scanned.update(scans)
            body = [v for v in ordered(value.args[2]) if v in named and Axis.STEP in v.axes]
            yield Loop(tuple(map(let, scans)), tuple(map(let, body)))

    params = sorted((v for v in values if v.prim is Prim.PARAM), key=_param_order)
    tables = dict.fromkeys(v.data for v in values if isinstance(v.data, Input))
    return Function(name, summary, tuple(params), tuple(tables), tuple(statements()), results)


def _param_order(param: Value) -> tuple[bool, str]:
    return not param.axes, str(param.data)


def _needing_names(values: list[Value], results: list[Value]) -> set[Value]:
    uses = Counter([*results, *(arg for value in values for arg in value.args)])
    named: set[Value] = set()
    sizes: dict[Value, int] = {}
    for value in values:
        if value.prim in _LEAVES:
            continue
        inline = [arg for arg in value.args if arg in sizes and arg not in named]
        for arg in sorted(inline, key=sizes.__getitem__, reverse=True):
            size = 1 + sum(sizes[other] for other in inline if other not in named)
            # What a loop does not change stays outside it.
            invariant = Axis.STEP in value.axes and Axis.STEP not in arg.axes
            if size > _LONGEST or invariant or value.prim is Prim.SCAN:
                named.add(arg)
        sizes[value] = 1 + sum(sizes[arg] for arg in inline if arg not in named)
        several = len(results) > 1 and value in results
        if uses[value] > 1 or several or value.prim in (Prim.LOAD, Prim.SCAN):
            named.add(value)
    return named
