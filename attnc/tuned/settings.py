"""A schedule as a target's knobs and their values. With none, it is the untuned one."""

from collections.abc import Mapping

Settings = Mapping[str, int]
Choices = Mapping[str, tuple[int, ...]]


def defaults_of(choices: Choices) -> dict[str, int]:
    return {knob: values[0] for knob, values in choices.items()}


def spelled(settings: Settings) -> str:
    """The same words for the same settings, in whatever order they were made."""
    return " ".join(f"{knob}={value}" for knob, value in sorted(settings.items())) or "untuned"
