"""What `attnc tune` may change in a Triton schedule.

A knob is named for its tiling and a field, as in `short_keys`. Tall tiles have `warp_rows` in place
of `rows`: their warps and rows only pay when changed together, and the search moves one knob.
"""

from collections.abc import Mapping
from dataclasses import replace

from attnc.codegen.schedule import Schedule, Tiling
from attnc.dsl.errors import TargetError, quoted
from attnc.dsl.ir import Variant
from attnc.targets.triton.schedule import SHARED_BYTES, schedule, shared_needed, with_residents

_ROWS = (16, 32, 64, 128, 256)
_KEYS = (16, 32, 64, 128, 256)
_STAGES = (1, 2, 3, 4, 5)
_ALLOWED = {
    "tall_keys": _KEYS,
    "tall_warps": (4, 8),
    "tall_warp_rows": (2, 4, 8, 16, 32),
    "tall_stages": _STAGES,
    "short_keys": _KEYS,
    "short_warps": (2, 4, 8),
    "short_stages": _STAGES,
    "short_waves": (1, 2, 3, 4, 6, 8),
    "short_rows": _ROWS[:3],
}


class _TooLarge(TargetError):
    """For one class of devices; a larger one may hold it."""


def choices(variant: Variant, device_class: str) -> dict[str, tuple[int, ...]]:
    """The default, and the allowed values on each side of it."""
    found = {}
    for knob, default in _defaults(variant, schedule(variant, device_class)).items():
        allowed = _ALLOWED[knob]
        place = allowed.index(default)
        found[knob] = (default, *allowed[place + 1 : place + 2], *allowed[:place][-1:])
    return found


def schedules(variant: Variant, settings: Mapping[str, int]) -> dict[str, Schedule]:
    """By class of devices. One module serves every device, so a class that is too small
    for the settings keeps its own schedule.
    """
    found, refusals = {}, []
    for name in SHARED_BYTES:
        try:
            found[name] = applied(variant, settings, name)
        except _TooLarge as refusal:
            found[name] = schedule(variant, name)
            refusals.append(refusal)
    if len(refusals) == len(found):
        raise refusals[0]
    return found


def applied(variant: Variant, settings: Mapping[str, int], device_class: str) -> Schedule:
    untuned = schedule(variant, device_class)
    if not settings:
        return untuned
    defaults, shared_bytes = _defaults(variant, untuned), SHARED_BYTES[device_class]
    for knob, value in settings.items():
        if knob not in defaults:
            known = f"it has {quoted(defaults)}" if defaults else "it has none"
            raise TargetError(
                f"the triton target has no knob `{knob}` for `{variant.name}`; {known}"
            )
        if value not in _ALLOWED[knob]:
            allowed = ", ".join(map(str, _ALLOWED[knob]))
            raise TargetError(f"`{knob}` cannot be {value}; the triton target takes {allowed}")
    values = defaults | dict(settings)

    def tuned(height: str, tiling: Tiling, rows: int) -> Tiling:
        other = replace(
            tiling,
            rows=rows,
            keys=values[f"{height}_keys"],
            warps=values[f"{height}_warps"],
            stages=values[f"{height}_stages"],
            waves=values.get(f"{height}_waves", tiling.waves),
        )
        if other == tiling:
            return tiling
        if rows not in _ROWS:
            raise TargetError(f"a tile has from {_ROWS[0]} to {_ROWS[-1]} rows, not {rows}")
        if (needed := shared_needed(variant, other, shared_bytes)) > shared_bytes:
            raise _TooLarge(
                f"{height} tiles of {rows} rows and {other.keys} keys in {other.stages} stages "
                f"need {needed} bytes of shared memory for `{variant.name}`, of {shared_bytes}"
            )
        if rows * tiling.warps > tiling.rows * other.warps:
            # A thread holds more sums than the cap on its registers was chosen for.
            other = replace(other, registers=None)
        return with_residents(variant, other, shared_bytes)

    short = tuned("short", untuned.short, values["short_rows"])
    if untuned.tall is None:
        return Schedule(short, None)
    tall_rows = values["tall_warps"] * values["tall_warp_rows"]
    return Schedule(short, tuned("tall", untuned.tall, tall_rows))


def changed(variant: Variant, settings: Mapping[str, int], device_class: str) -> tuple[int, ...]:
    """The places of the tilings that `settings` make other than the default."""
    tuned, untuned = applied(variant, settings, device_class), schedule(variant, device_class)
    return tuple(
        place for place, each in enumerate(tuned.tilings) if each != untuned.tilings[place]
    )


def _defaults(variant: Variant, untuned: Schedule) -> dict[str, int]:
    if variant.is_indexer:
        return {}
    fields = {f"short_{name}": value for name, value in vars(untuned.short).items()}
    if tall := untuned.tall:
        fields |= {f"tall_{name}": value for name, value in vars(tall).items()}
        fields["tall_warp_rows"] = tall.rows // tall.warps
    if variant.batch_invariant:
        del fields["short_waves"]  # its splits do not follow the device's load
    return {knob: fields[knob] for knob in _ALLOWED if knob in fields}
