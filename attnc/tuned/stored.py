"""Finding a variant's stored schedule, for `load`, `verify` and `gen`. Needs no torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING

from attnc import targets
from attnc.dsl.errors import InputError, TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Kernels, Target, Tunable
from attnc.tuned import store
from attnc.tuned.meaning import meaning
from attnc.tuned.store import OFF, VARIABLE, Tuning

if TYPE_CHECKING:
    from torch import device


def kernels(target: Target, variant: Variant, on: device) -> Kernels:
    """What an op runs on a device. It asks once, at its first call there."""
    tuning = for_device(target, variant, on)
    if tuning is None:
        return target.kernels(variant, on)
    # A missing compiler is no fault of the schedule.
    target.toolchain()
    with _blaming(tuning, variant):
        return _tuned(target, tuning).kernels(variant, on)


def for_device(target: Target, variant: Variant, on: device) -> Tuning | None:
    """A target that the caller made, such as a tuned one, runs as it is."""
    if not (isinstance(target, Tunable) and targets.is_listed(target)):
        return None
    path = store.location()
    # Only a file that the user named must exist.
    if path is None or not (os.environ.get(VARIABLE) or os.path.exists(path)):
        return None
    found = _of(variant, target, store.read(path))
    if not found:
        return None
    architecture, name = target.architecture(on), device_name(on)
    return next((t for t in found if (t.device, t.architecture) == (name, architecture)), None)


def device_name(on: device) -> str:
    """As tuning files and reports have it."""
    import torch

    return "cpu" if on.type == "cpu" else str(getattr(torch, on.type).get_device_name(on))


def for_source(
    variants: Sequence[Variant], chosen: Sequence[Target], device: str | None
) -> dict[tuple[Variant, Target], Tuning]:
    """With no device at hand, `device` is part of the name of one in the file."""
    path = store.location()
    if path is None:
        raise InputError(f"{VARIABLE} is `{OFF}`, so there are no stored schedules to use")
    if not path.exists():
        raise InputError(f"there is no tuning file at {path}; run `attnc tune`, or set {VARIABLE}")
    everything = store.read(path)
    tunings = _named(everything, device) if device else everything
    if device and not tunings:
        raise InputError(f"{path} has no device like `{device}`; it has {_places(everything)}")
    picked = {}
    for variant, target in product(variants, chosen):
        found = _of(variant, target, tunings)
        if len(found) > 1:
            raise InputError(
                f"`{variant.name}` is tuned on {target.name} for {_places(found)}; "
                "pick one with --device"
            )
        if found:
            picked[variant, target] = found[0]
    return picked


def applied(tuning: Tuning, target: Target, variant: Variant) -> Target:
    """The tuned target, which is known to give source for the variant."""
    with _blaming(tuning, variant):
        tuned = _tuned(target, tuning)
        tuned.sources(variant)
    return tuned


def _tuned(target: Target, tuning: Tuning) -> Target:
    if not isinstance(target, Tunable):
        raise TargetError(f"the {target.name} target has no knobs")
    return target.tuned(tuning.settings)


def _of(variant: Variant, target: Target, tunings: Sequence[Tuning]) -> list[Tuning]:
    wanted = meaning(variant)
    return [each for each in tunings if each.target == target.name and each.meaning == wanted]


def _named(tunings: Sequence[Tuning], device: str) -> list[Tuning]:
    """The closest kind of match wins, or an L4 could not be told from an L40S."""
    words = re.escape(device)
    for pattern in rf"^{words} \(\w+\)$", rf"(?<!\w){words}(?!\w)", words:
        if found := [each for each in tunings if re.search(pattern, each.place, re.IGNORECASE)]:
            return found
    return []


def _places(tunings: Sequence[Tuning]) -> str:
    return ", ".join(sorted({each.place for each in tunings})) or "none"


@contextmanager
def _blaming(tuning: Tuning, variant: Variant) -> Iterator[None]:
    try:
        yield
    except TargetError as error:
        raise TargetError(
            f"the schedule of `{variant.name}` for {tuning.place} in {store.location()} cannot be "
            f"used: {error}. Run `attnc tune --target {tuning.target}` on its spec again, remove "
            f"the entry, or set {VARIABLE}={OFF}."
        ) from error
