"""Where `attnc verify` runs or builds each variant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import typer

from attnc.call.dispatch import built_instead
from attnc.cli.selection import able_targets
from attnc.dsl.errors import quoted
from attnc.dsl.ir import Variant
from attnc.targets.base import Target


def require_known(architectures: Sequence[str], targets: Sequence[Target]) -> None:
    known = [architecture for target in targets for architecture in target.architectures]
    for architecture in architectures:
        if architecture not in known:
            remedy = f"use one of {quoted(known)}" if known else "this target builds nothing"
            raise typer.BadParameter(f"unknown `{architecture}`; {remedy}", param_hint="--arch")


@dataclass
class Places:
    targets: Sequence[Target]
    # Targets that the user named are never skipped.
    named: bool
    architectures: Sequence[str]
    device: str | None
    # Whether a target that needs an absent GPU is built instead.
    may_build: bool
    skipped: list[dict[str, str]] = field(default_factory=list)

    def of(self, variant: Variant) -> list[tuple[str, str | None]]:
        """Each target, with an architecture to build for, or None to run it."""
        able = self.targets
        if self.architectures:
            able = [target for target in able if {*self.architectures} & {*target.architectures}]
        if not self.named:
            able = able_targets(variant, able, partial(self._require_able, variant), self.skipped)
        run: Sequence[str | None] = [None]
        return [(t.name, each) for t in able for each in self._built_for(t) or run]

    def _built_for(self, target: Target) -> Sequence[str]:
        if self.architectures:
            return [each for each in target.architectures if each in self.architectures]
        return built_instead(target) if self.may_build else ()

    def _require_able(self, variant: Variant, target: Target) -> None:
        from attnc.verify.run import choose_device

        target.toolchain()
        if not self._built_for(target):
            choose_device(self.device, target)
        target.sources(variant)
