"""The kernel for sm_90a, on `wgmma` and the copy engine. It alone has knobs."""

from collections.abc import Mapping

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.cuda.hopper import defaults, e4m3, lagging, schedule, thin
from attnc.targets.cuda.hopper.defaults import far_keys
from attnc.targets.cuda.hopper.schedule import ARCHITECTURE, KNOBS, HopperTiles

__all__ = ["ARCHITECTURE", "KNOBS", "HopperTiles", "choices", "default_knobs", "far_keys", "tiles"]


def default_knobs(variant: Variant) -> dict[str, int] | None:
    """None if the variant has no Hopper kernel."""
    return (e4m3.default_knobs if variant.e4m3_products else defaults.default_knobs)(variant)


def fit(variant: Variant, knobs: Mapping[str, int]) -> HopperTiles | None:
    if variant.e4m3_products:
        return e4m3.fit(variant, knobs)
    found = thin.fit(variant, knobs) or schedule.fit(variant, knobs)
    return found and lagging.if_it_can(variant, found)


def tiles(variant: Variant, settings: Mapping[str, int]) -> HopperTiles | None:
    """None if the variant does not fit this family. `settings` replace default knobs."""
    for name, value in settings.items():
        if value not in KNOBS.get(name, ()):
            raise TargetError(f"the cuda target has no setting `{name} = {value}`")
    knobs = default_knobs(variant)
    found = fit(variant, {**knobs, **settings}) if knobs else None
    if settings and not found:
        raise TargetError(f"the cuda target cannot build `{variant.name}` with {dict(settings)}")
    return found


def choices(variant: Variant) -> dict[str, tuple[int, ...]]:
    """Every knob's default, then any values near it that give another kernel."""
    knobs, found = default_knobs(variant) or {}, {}
    for name, default in knobs.items():
        distinct: dict[HopperTiles | None, int] = {}
        for value in sorted(KNOBS[name], key=lambda value: abs(value - default)):
            distinct.setdefault(fit(variant, knobs | {name: value}), value)
        distinct.pop(None, None)
        found[name] = tuple(distinct.values())[:5]
    return found
