"""Resolves the names of one flattened block, and expands its expressions to IR."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from attnc.dsl import limits, names, slips, syntax
from attnc.dsl.builder import A_TYPE, COMPARE_IT, Builder, check_divisors
from attnc.dsl.errors import SpecError, count, quoted
from attnc.dsl.flatten import default
from attnc.dsl.ir import Builtin, Const, Dim, Expr, Input, Op, SlotSource, Type
from attnc.dsl.library import NOT_IN_A_DEF, PRELUDE_NAME
from attnc.dsl.source import Span
from attnc.dsl.syntax_errors import too_deep

# Beside an expression, a name may stand for a whole tensor, a word such as `bf16`, or `none`.
Value = Expr | Input | str | None


@dataclass(slots=True)
class Frame:
    """Where an expression is expanded: in the block, or in a `def` given these arguments."""

    in_def: bool = False
    arguments: Mapping[str, Value] = field(default_factory=dict)
    # Inside the prelude, errors and IR nodes point at the user's call.
    call: Span | None = None

    def at(self, node: syntax.Node) -> Span:
        return self.call or node.span


def describe(value: Value) -> str:
    if isinstance(value, Expr):
        return A_TYPE[value.type]
    if isinstance(value, Input):
        return f"the tensor `{value.name}`"
    return f"`{value or 'none'}`"


class Scope:
    """Evaluates each statement once, when it is first needed."""

    def __init__(
        self,
        block: syntax.Name,
        statements: Mapping[str, syntax.Statement],
        defs: Mapping[str, syntax.Definition],
        formats: Mapping[str, syntax.Format] | None = None,
    ) -> None:
        self.builder = Builder()
        self.suspects: list[slips.Suspect] = []
        self.defs, self.formats = defs, formats or {}
        self._block = block
        self._statements = statements
        self._values: dict[str, Value] = {}
        self._active: list[str] = []
        self._depth = 0
        self.slot_sources: list[Input] = []

    def choices(self, field: str) -> tuple[str, ...]:
        """The words that a field may be set to."""
        formats = self.formats if field in names.CACHE_TYPES else ()
        return *names.CHOICES.get(field, ()), *formats

    def sets(self, field: str) -> bool:
        """A `let` or an input may have the name of a field that yields."""
        return isinstance(self._statements.get(field), syntax.Field)

    def span(self, name: str) -> Span:
        """Where a field gets its value; the block's name for a default."""
        statement = self._statements.get(name)
        return statement.value.span if isinstance(statement, syntax.Field) else self._block.span

    def value(self, name: str, asked_at: Span | None = None) -> Value:
        """Of a field, a `let` or an input."""
        if name in self._values:
            return self._values[name]
        if name in self._active:
            route = " -> ".join([*self._active[self._active.index(name) :], name])
            remedy = f"break the cycle; in a block that extends another, write `super.{name}`"
            span = self.span(name) if name in names.FIELDS else asked_at
            raise SpecError(f"`{name}` is defined in terms of itself: {route}", span, remedy)
        self._active.append(name)
        statement = self._statements.get(name)
        result: Value
        if isinstance(statement, syntax.InputDeclaration):
            dims = [self._dim(dim) for dim in statement.dims]
            if math.prod(dim for dim in dims if isinstance(dim, int)) > limits.ELEMENTS:
                message = f"`{name}` has more than {limits.ELEMENTS:,} elements"
                remedy = "write `_` for a size that the call decides"
                raise SpecError(message, statement.name.span, remedy)
            by_slot = tuple(axis for axis, dim in enumerate(statement.dims) if self._is_slots(dim))
            kind = _input_type(statement.type)
            result = Input(name, kind, tuple(dims), statement.name.span, by_slot=by_slot)
        elif (node := statement.value if statement else default(name)) is None:
            message = f"`{self._block.text}` does not set `{name}`"
            raise SpecError(message, self._block.span, f"add `{name} = ...` to the block")
        elif isinstance(node, syntax.Name) and self._is_choice(name, node.text):
            result = node.text  # `layout = split` beside a `let split`
        else:
            result = self._expand(node, Frame(call=None if statement else self._block.span))
        self._active.pop()
        self._values[name] = result
        return result

    def _is_choice(self, field: str, word: str) -> bool:
        """A `let` that is named like a format of the prelude may choose among formats."""
        is_field = self.sets(field) or field not in self._statements
        is_own = word in self.formats and isinstance(self._statements.get(word), syntax.Let)
        chooses = is_own and any(
            each.text in (*self.formats, *names.WORDS)
            for each in syntax.mentions(*syntax.expressions(self._statements[word]))
        )
        return is_field and word in self.choices(field) and not chooses

    def _is_slots(self, node: syntax.Node) -> bool:
        is_own = (
            isinstance(self._statements.get(names.SLOTS), syntax.Let) or names.SLOTS in self.defs
        )
        return isinstance(node, syntax.Name) and node.text == names.SLOTS and not is_own

    def _slot(self, position: str, span: Span) -> Expr:
        """Of the key or the query's own token. A query before its request's first key has -1."""
        if not self.slot_sources:
            taken = {*self._statements, *self.defs}
            table, flag = (
                next(name for n in range(len(taken) + 1) if (name := stem + "_" * n) not in taken)
                for stem in ("slot_table", "is_unpaged")
            )
            self.slot_sources = [
                SlotSource(table, Type.I32, ("requests", "_"), span),
                SlotSource(flag, Type.BOOL, (), span),
            ]
        build, (places, is_unpaged) = self.builder, self.slot_sources
        page = _scalar(self._readable("page", self.value("page", span), span), span)
        r, at = Builtin(Type.I32, span, "r"), Builtin(Type.I32, span, position)
        zero = build.literal(0, span)

        def apply(op: Op, *args: Expr) -> Expr:
            return build.operate(op, args, span)

        first = apply(Op.MUL, build.read(places, [r, apply(Op.FLOORDIV, at, page)], span), page)
        paged = apply(Op.ADD, first, apply(Op.MOD, at, page))
        unpaged = apply(Op.ADD, build.read(places, [r, zero], span), at)
        slot = build.select(build.read(is_unpaged, (), span), unpaged, paged, span)
        if position == "k":
            return slot
        return build.select(apply(Op.LT, at, zero), build.literal(-1, span), slot, span)

    def _dim(self, node: syntax.Node) -> Dim:
        if self._is_slots(node):
            return "_"
        if isinstance(node, syntax.Name) and node.text in names.OPEN_DIMS:
            return cast(Dim, node.text)
        size = self._expand(node, Frame())
        if isinstance(size, Expr):
            check_divisors(size)
        if not (isinstance(size, Const) and size.type is Type.I32 and size.value >= 1):
            remedy = "write `_` for a size that changes from call to call"
            message = "a dimension is a positive int constant, `requests`, `tokens` or `_`"
            raise SpecError(message, node.span, remedy)
        return int(size.value)

    def _expand(self, node: syntax.Node, frame: Frame) -> Value:
        span = frame.at(node)
        self.builder.spend(1, span)
        self._depth += 1
        if self._depth > limits.DEPTH:
            raise too_deep(span)
        result: Value
        match node:
            case syntax.Name():
                result = self._name(node, frame)
            case syntax.Literal(value=literal):
                result = None if literal is None else self.builder.literal(literal, span)
            case syntax.Compound(kind="call"):
                result = self._call(node.words[0], node.args, frame, span)
            case syntax.Compound(kind="index"):
                result = self._index(node, frame)
            case syntax.Compound(kind="unary"):
                result = self._unary(node, frame)
            case syntax.Compound(kind="chain"):
                ops = [(Op(operator.text), frame.at(operator)) for operator in node.words]
                word = ops[0][0].value if ops[0][0] in (Op.AND, Op.OR) else None
                args = [self._operand(arg, frame, condition_of=word) for arg in node.args]
                result = self.builder.chain(ops, args, span)
                found = slips.in_chain(node, args, self._active[-1] == "scale")
                self.suspects += ((None, finding) for finding in found)
            case syntax.Compound(kind="conditional"):
                result = self._conditional(node, frame)
            case _:
                raise AssertionError(f"flattening leaves no {node}")
        self._depth -= 1
        return result

    def _operand(self, node: syntax.Node, frame: Frame, condition_of: str | None = None) -> Expr:
        expr = _scalar(self._expand(node, frame), frame.at(node))
        if condition_of and expr.type is not Type.BOOL:
            message = f"`{condition_of}` takes a bool, not {A_TYPE[expr.type]}"
            raise SpecError(message, frame.at(node), COMPARE_IT)
        return expr

    def _unary(self, node: syntax.Compound, frame: Frame) -> Expr:
        span, sign, (written,) = frame.at(node), node.words[0].text, node.args
        match sign, written:
            case "-", syntax.Literal(value=int(value)) if value > 1:
                return self.builder.literal(-value, span)  # the least i32 has no positive twin
        operand = self._operand(written, frame, "not" if sign == "not" else None)
        if sign != "+":
            return self.builder.operate(Op.NOT if sign == "not" else Op.NEG, [operand], span)
        if operand.type is Type.BOOL:
            raise SpecError("`+` takes a number, not a bool", span, "remove the `+`")
        return operand

    def _conditional(self, node: syntax.Compound, frame: Frame) -> Value:
        first, test, last = node.args
        condition = self._operand(test, frame, "if")
        then, otherwise = self._expand(first, frame), self._expand(last, frame)
        both_scalars = isinstance(then, Expr) and isinstance(otherwise, Expr)
        if isinstance(condition, Const) and not both_scalars:
            return then if condition.value else otherwise
        branches = _scalar(then, frame.at(first)), _scalar(otherwise, frame.at(last))
        return self.builder.select(condition, *branches, frame.at(node))

    def _name(self, node: syntax.Name, frame: Frame) -> Value:
        name, span = node.text, frame.at(node)
        if name in frame.arguments:
            return frame.arguments[name]
        if name in names.BUILTINS:
            return Builtin(names.BUILTINS[name], span, name)
        if self._is_function(name, frame):
            return self._call(node, (), frame, span)
        if name in names.FIELDS and (self.sets(name) or name not in self._statements):
            value = self.value(name, span) if name in names.CONSTANT_FIELDS else None
            return self._readable(name, value, span)
        if isinstance(self._statements.get(name), syntax.Field):  # an indexer's `top`
            return self._readable(name, self.value(name, span), span)
        if name in self._statements and not frame.in_def:
            value = self.value(name, span)
            if isinstance(value, Input) and not value.dims:
                return self.builder.read(value, (), span)
            return value
        if name in names.WORDS or name in self.formats:
            return name
        if name == "inf":
            return self.builder.literal(math.inf, span)
        if name in names.SLOT_BUILTINS:
            return self._slot(names.SLOT_BUILTINS[name], span)
        raise self._unknown(node, frame)

    def _is_function(self, name: str, frame: Frame) -> bool:
        hidden = name in self._statements and not frame.in_def
        return name in self.defs or (name in names.FUNCTIONS and not hidden)

    def _readable(self, name: str, value: Value, span: Span) -> Value:
        """A field's value as an expression sees it."""
        if isinstance(value, Const):
            return self.builder.widen(value) if name == "scale" else value
        if isinstance(value, str):
            return value
        if isinstance(value, Expr):
            check_divisors(value)
        remedy = f"name its value with `let`; for the parent's, write `super.{name}`"
        raise SpecError(f"`{name}` cannot be read: it is not a constant", span, remedy)

    def _unknown(self, node: syntax.Name, frame: Frame) -> SpecError:
        name, span = node.text, frame.at(node)
        if name in (*names.OPEN_DIMS, names.SLOTS):
            remedy = "it may stand alone as a dimension of an input; see also `q_len` and `kv_len`"
            return SpecError(f"`{name}` has no value", span, remedy)
        if frame.in_def:
            return SpecError(f"unknown name `{name}`", span, NOT_IN_A_DEF)
        known = [*self._statements, *self.defs, *names.BUILTINS, *names.FUNCTIONS]
        known += [*names.CONSTANT_FIELDS, *sorted(names.WORDS), *self.formats, *names.OPEN_DIMS]
        known += ["true", "false", "none", "inf", *names.SLOT_BUILTINS, names.SLOTS]
        otherwise = f"declare it with `let {name} = ...` or `input {name}: ...`"
        if name == "clamp":
            otherwise = "only a format has it; write `min(max(x, least), most)`"
        if choices := self.choices(self._active[-1]):
            known, otherwise = list(choices), f"choose one of {quoted(choices)}"
        elif span.source.text.split("\n")[span.line - 1][: span.column - 1].endswith("// "):
            otherwise += "; a comment starts with `#`"
        return SpecError(f"unknown name `{name}`", span, names.suggest(name, known, otherwise))

    def _call(
        self, callee: syntax.Name, args: tuple[syntax.Node, ...], frame: Frame, span: Span
    ) -> Value:
        name = callee.text
        if name in frame.arguments or not self._is_function(name, frame):
            value = self._name(callee, frame)
            remedy = f"write `{name}[...]`" if isinstance(value, Input) else "is a `*` missing?"
            raise SpecError(f"`{name}` is not a function", frame.at(callee), remedy)
        if definition := self.defs.get(name):
            parameters = [parameter.text for parameter in definition.parameters]
            check_arity(name, parameters, len(args), span)
            values = [self._expand(arg, frame) for arg in args]
            call = span if definition.name.span.source.name == PRELUDE_NAME else None
            inner = Frame(True, dict(zip(parameters, values, strict=True)), call)
            result = self._expand(definition.body, inner)
            if call and isinstance(result, Expr):
                self.suspects += slips.in_prelude(name, values, result, span)
            return result
        op = names.FUNCTIONS[name]
        operands = [self._operand(arg, frame) for arg in args]
        if op not in (Op.MIN, Op.MAX):
            check_arity(name, ["x"], len(args), span)
            return self.builder.operate(op, operands, span)
        if len(args) < 2:
            message = f"`{name}` takes 2 or more arguments, not {len(args)}"
            raise SpecError(message, span, f"write `{name}(a, b)`")
        return self.builder.extremum(op, operands, span)

    def _index(self, node: syntax.Compound, frame: Frame) -> Expr:
        name, span = node.words[0].text, frame.at(node)
        tensor = self._name(node.words[0], frame)
        if not isinstance(tensor, Input):
            remedy = "only an input with dimensions can be, such as `input x: f32[heads]`"
            raise SpecError(f"`{name}` cannot be indexed", span, remedy)
        if len(node.args) != len(tensor.dims):
            message = f"`{name}` takes {count(len(tensor.dims), 'index', 'indices')}"
            remedy = f"it is declared as `{tensor.declaration}`"
            raise SpecError(f"{message}, not {len(node.args)}", span, remedy)
        return self.builder.read(tensor, [self._operand(arg, frame) for arg in node.args], span)


def _scalar(value: Value, span: Span) -> Expr:
    if isinstance(value, Expr):
        return value
    remedy = "it can only be the whole value of a field"
    if isinstance(value, Input):
        remedy = f"read one element: `{value.name}[...]`"
    raise SpecError(f"expected a number or a bool, found {describe(value)}", span, remedy)


def _input_type(word: syntax.Name) -> Type:
    types = [each.value for each in Type]
    if word.text in types:
        return Type(word.text)
    remedy = names.suggest(word.text, types, f"choose one of {quoted(types)}")
    if word.text in ("bf16", "f16"):
        remedy = "write `f32`, which also accepts a 16-bit tensor"
    raise SpecError(f"`{word.text}` is not a type of input", word.span, remedy)


def check_arity(name: str, parameters: list[str], given: int, span: Span) -> None:
    if given != len(parameters):
        message = f"`{name}` takes {count(len(parameters), 'argument')}, not {given}"
        usage = f"{name}({', '.join(parameters)})" if parameters else name
        raise SpecError(message, span, f"write `{usage}`")
