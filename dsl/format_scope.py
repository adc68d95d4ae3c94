"""Resolves the names of one `format` block, for rows of one width."""

from collections.abc import Mapping

from attnc.dsl import names, syntax
from attnc.dsl.errors import SpecError
from attnc.dsl.ir import NEW_ROW, Builtin, Const, Expr, Extreme, Input, Op, Type
from attnc.dsl.scope import Frame, Scope, Value, check_arity
from attnc.dsl.source import Span

_INSTEAD = {
    "round": "leave it out: a `store` rounds its result to the nearest even element",
    "ceil": "write `-floor(-y)`",
    **dict.fromkeys(("head_dim", "value_dim"), "write `dim`, which is the width of either row"),
    **dict.fromkeys(("amax", "absmax"), "`peak(0, dim)` is the row's largest magnitude"),
}


class FormatScope(Scope):
    """A part may be named like a function: `min[0]` is the part, and `min(a, b)` the function."""

    def __init__(
        self, block: syntax.Format, defs: Mapping[str, syntax.Definition], dim: int
    ) -> None:
        super().__init__(block.name, {each.name.text: each for each in block.statements}, defs)
        self.parts: dict[str, Input] = {}
        self._stores = {each.name.text: each for each in block.stores}
        self._width = dim
        self._row = Input(NEW_ROW, Type.F32, (dim,), block.name.span)
        self._extremes: dict[tuple[str, int], Extreme] = {}

    def expression(self, owner: str, node: syntax.Node) -> Value:
        self._active.append(owner)
        result = self._expand(node, Frame())
        self._active.pop()
        return result

    def _name(self, node: syntax.Name, frame: Frame) -> Value:
        name, span = node.text, frame.at(node)
        if name in frame.arguments:
            return frame.arguments[name]
        if name in self._stores and not frame.in_def:
            if name not in self.parts:
                remedy = "it reads only `dim` and constants"
                raise SpecError("a part's size cannot depend on a part", span, remedy)
            return self.parts[name]
        if isinstance(self._statements.get(name), syntax.Let) and not frame.in_def:
            return self.value(name, span)
        if self._is_function(name, frame):
            return self._call(node, (), frame, span)
        if name == "inf":
            return self.builder.literal(float(name), span)
        if name in names.FORMAT_BUILTINS and not frame.in_def:
            given: dict[str, Value] = {NEW_ROW: self._row}
            given["dim"] = self.builder.literal(self._width, span)
            return given.get(name, Builtin(Type.I32, span, name))
        known = [*self._stores, *self._statements, *self.defs, *names.FORMAT_BUILTINS]
        known += [*names.FUNCTIONS, *names.FORMAT_FUNCTIONS, "true", "false"]
        otherwise = "a format reads `dim`, `x`, `i`, `c`, its parts and its `let`s"
        remedy = otherwise if len(name) == 1 else names.suggest(name, known, otherwise)
        raise SpecError(f"unknown name `{name}` in a format", span, _INSTEAD.get(name, remedy))

    def _is_function(self, name: str, frame: Frame) -> bool:
        is_own = name in names.FORMAT_FUNCTIONS and not frame.in_def
        return is_own or name in self.defs or name in names.FUNCTIONS

    def _call(
        self, callee: syntax.Name, args: tuple[syntax.Node, ...], frame: Frame, span: Span
    ) -> Value:
        name = callee.text
        if name not in names.FORMAT_FUNCTIONS or name in self.defs or frame.in_def:
            return super()._call(callee, args, frame, span)
        check_arity(name, list(names.FORMAT_FUNCTIONS[name]), len(args), span)
        operands = [self._operand(arg, frame) for arg in args]
        if name == "clamp":
            return self._clamp(*operands, span=span)
        first, count = operands
        if not (isinstance(count, Const) and count.type is Type.I32 and count.value >= 1):
            message = f"`{name}` takes a constant number of channels, from 1"
            raise SpecError(message, frame.at(args[1]), f"write `{name}(32 * i, 32)`, say")
        width = int(count.value)
        made = Extreme(name, Type.F32, (self._width - width + 1,), span, width)
        return self.builder.read(self._extremes.setdefault((name, width), made), [first], span)

    def _clamp(self, x: Expr, least: Expr, most: Expr, *, span: Span) -> Expr:
        """Unlike `min` and `max`, it keeps a NaN."""
        build = self.builder
        capped = build.select(build.operate(Op.GT, [x, most], span), most, x, span)
        return build.select(build.operate(Op.LT, [x, least], span), least, capped, span)
