"""The variants and targets that a command's options select."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import typer

from attnc import targets
from attnc.call.loading import open_spec
from attnc.cli.output import finish
from attnc.dsl import SpecFile
from attnc.dsl.errors import SpecError, SpecWarning, TargetError, did_you_mean, quoted
from attnc.dsl.ir import Variant
from attnc.dsl.limits import PastLimit
from attnc.dsl.recovery import MOST_ERRORS, all_errors
from attnc.specs import bundled_blocks
from attnc.targets.base import Target


@dataclass(frozen=True)
class Selected:
    # The file or bundled name that leads back to the block.
    spec: str
    overrides: dict[str, str]
    variant: Variant
    doubts: list[SpecWarning]


def select_variants(
    specs: Sequence[str], name: str | None, settings: Sequence[str] | None
) -> tuple[list[Selected], list[SpecError]]:
    """Every block that is right, and the errors of the others."""
    overrides = dict(map(_setting, settings or ()))
    errors: list[SpecError] = []
    programs: list[SpecFile] = []
    blocks: list[tuple[str, SpecFile, str]] = []
    for spec in dict.fromkeys(_files(specs, errors)):
        try:
            program, implied = open_spec(spec)
        except SpecError as error:
            errors += _with_the_rest([error], spec, name, overrides)
            continue
        programs.append(program)
        wanted = implied if name is None else name
        blocks += [(spec, program, each) for each in program.names if wanted in (None, each)]
    if not blocks and not errors:
        errors.append(_nothing_selected(programs, name))

    # A name that no block has goes to them all, so that each refuses it.
    known = [_overridable(program, block) for _, program, block in blocks]
    unknown = overrides.keys() - set().union(*known)
    selected = []
    firsts: dict[str, list[SpecError]] = {}
    for (spec, program, block), own in zip(blocks, known, strict=True):
        if spec in firsts and isinstance(firsts[spec][-1], PastLimit):
            continue
        given = {key: value for key, value in overrides.items() if key in own | unknown}
        try:
            variant, doubts = program.checked(block, given)
        except SpecError as error:
            firsts.setdefault(spec, []).append(error)
        else:
            selected.append(Selected(spec, given, variant, doubts))
    for spec, found in firsts.items():
        errors += _with_the_rest(found, spec, name, overrides)
    return selected, errors


def require_variants(
    specs: Sequence[str], name: str | None, settings: Sequence[str] | None, as_json: bool
) -> list[Selected]:
    """Ends the command if any block is wrong."""
    selected, errors = select_variants(specs, name, settings)
    if errors:
        finish(as_json, errors)
    return selected


def show_doubts(selected: Sequence[Selected], as_json: bool) -> list[dict[str, object]]:
    """Blocks that extend one block share its doubts, which are told once."""
    doubts = {str(doubt): doubt for each in selected for doubt in each.doubts}
    for text in () if as_json else doubts:
        print(f"warning: {text}", file=sys.stderr)
    return [doubt.as_json() for doubt in doubts.values()]


def _with_the_rest(
    firsts: Sequence[SpecError], spec: str, block: str | None, overrides: dict[str, str]
) -> list[SpecError]:
    """The first error of each block, and the file's others if one has a place in that file."""
    found = list(firsts)
    own = [e.span.source for e in firsts if e.span and Path(e.file) == Path(spec)]
    if own and own[0].text and not isinstance(firsts[-1], PastLimit):
        found += all_errors(own[0], block, overrides)
    found.sort(key=lambda error: (Path(error.file) != Path(spec), error.line, error.column))
    return list({str(error): error for error in found}.values())[:MOST_ERRORS]


def select_targets(names: Sequence[str] | None) -> list[Target]:
    for name in names or ():
        if name not in targets.names():
            remedy = did_you_mean(name, targets.names(), f"use one of {quoted(targets.names())}")
            raise typer.BadParameter(f"no target `{name}`; {remedy}", param_hint="--target")
    if names:
        return list(map(targets.get, dict.fromkeys(names)))
    return [target for target in map(targets.get, targets.names()) if target.shared_sources()]


def able_targets(
    variant: Variant,
    implied: Sequence[Target],
    attempt: Callable[[Target], object],
    skipped: list[dict[str, str]],
) -> list[Target]:
    """Those on which `attempt` raises no TargetError. The others are reported in `skipped`.

    One target's limit must not stop a command that named no target, unless none is left.
    """
    able, refusals = [], {}
    for target in implied:
        try:
            attempt(target)
        except TargetError as error:
            refusals[target.name] = str(error)
        else:
            able.append(target)
    if not able:
        raise TargetError("; ".join(dict.fromkeys(refusals.values())))
    skipped += (
        {"variant": variant.name, "target": t, "reason": why} for t, why in refusals.items()
    )
    return able


def show_skipped(skipped: Sequence[dict[str, str]]) -> None:
    """A missing toolchain is told once, however many variants it stops."""
    for target, reason in dict.fromkeys((each["target"], each["reason"]) for each in skipped):
        print(f"skipped {target}: {reason}", file=sys.stderr)


def _setting(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise typer.BadParameter(f"expected NAME=VALUE, got {text!r}", param_hint="--set")
    return name, value


def _files(specs: Sequence[str], errors: list[SpecError]) -> Iterator[str]:
    for spec in specs:
        if not os.path.isdir(spec):
            yield spec
        elif files := sorted(Path(spec).glob("*.attn")):
            yield from map(str, files)
        elif spec in bundled_blocks():
            yield spec  # as after `attnc gen NAME -o NAME`
        else:
            errors.append(SpecError(f"the folder {spec} holds no .attn file"))


def _overridable(program: SpecFile, block: str) -> set[str]:
    try:
        return program.overridable(block)
    except SpecError:
        return set()  # making the variant raises the same error, and reports it


def _nothing_selected(programs: Sequence[SpecFile], name: str | None) -> SpecError:
    names = [each for program in programs for each in program.names]
    if name is not None and names:
        remedy = did_you_mean(name, names, f"name one of {quoted(names)}")
        return SpecError(f"there is no block named `{name}`", remedy=remedy)
    files = ", ".join(program.source.name for program in programs)
    remedy = "add one: `attention name { heads = 8; head_dim = 64 }`"
    return SpecError(f"there is no `attention` block in {files}", remedy=remedy)
