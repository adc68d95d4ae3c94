"""From a spec's file, text or bundled name to an Op."""

from __future__ import annotations

import os
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from attnc.call.dispatch import AUTO, named, takes_jax
from attnc.dsl import SpecFile, parse, parse_file
from attnc.dsl.errors import InputError, SpecError, TargetError, did_you_mean, quoted
from attnc.dsl.ir import Variant
from attnc.specs import bundled_blocks
from attnc.targets.base import Target

if TYPE_CHECKING:
    from attnc.call.op import Op

Spec = str | os.PathLike[str]


def load(
    spec: Spec, /, name: str | None = None, *, target: str | Target = AUTO, **overrides: Any
) -> Op:
    """The variant `name` of a spec file, or a bundled variant by its name alone.

    `name` is optional for a file of one block. Other keywords override a constant field or a `let`.
    An `indexer` block gives an `Indexer`. What is doubtful in the spec is a `SpecWarning`.
    """
    program, implied = open_spec(spec)
    return _checked_op(program, implied if name is None else name, overrides, target)


def compile(
    text: str, /, name: str | None = None, *, target: str | Target = AUTO, **overrides: Any
) -> Op:
    """As `load`, from a spec's text."""
    if not isinstance(text, str):
        raise InputError(
            f"`text`: expected a spec's text, got a value of type {type(text).__name__}; "
            "attnc.load reads a file"
        )
    return _checked_op(parse(text), name, overrides, target)


def from_listing(text: str, target: str | Target, **overrides: Any) -> Op:
    """As `compile`, for text that attnc wrote: no slip is refused or warned of.

    A stored listing must open whatever has been learned about slips since.
    """
    return make_op(parse(text).variant(None, overrides, lenient=True), target)


def _checked_op(
    program: SpecFile, name: str | None, overrides: dict[str, Any], target: str | Target
) -> Op:
    variant, doubts = program.checked(name, overrides)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return make_op(variant, target)


def open_spec(spec: Spec) -> tuple[SpecFile, str | None]:
    """The parsed file, and the block that `spec` named if it is a bundled variant's name."""
    if not isinstance(spec, str | os.PathLike):
        raise InputError(
            "`spec`: expected a path or a bundled variant's name, "
            f"got a value of type {type(spec).__name__}"
        )
    path = os.fspath(spec)
    if os.path.isfile(path):
        return parse_file(path), None
    if path in bundled_blocks():
        return parse_file(bundled_blocks()[path]), path
    if os.path.exists(path):
        return parse_file(path), None
    if "{" in path:
        raise SpecError("this is a spec's text, not a file's name", remedy="use attnc.compile")
    known = bundled_blocks()
    remedy = did_you_mean(path, known, f"the bundled variants are {quoted(known)}")
    raise SpecError(f"`{path}` is neither a file nor a bundled variant", remedy=remedy)


def require_torch() -> None:
    if find_spec("torch") is None:
        raise TargetError("running kernels needs PyTorch: pip install 'attnc[triton]'")


def make_op(variant: Variant, target: str | Target) -> Op:
    chosen = named(target)
    if chosen is not None and takes_jax(chosen):
        if find_spec("jax") is None:
            chosen.toolchain()  # raises, and says what to install
    elif chosen is not None or find_spec("jax") is None:
        require_torch()
    from attnc.call.op import Indexer, Op

    return (Indexer if variant.is_indexer else Op)(variant, target)
