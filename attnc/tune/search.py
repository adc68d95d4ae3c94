"""Coordinate descent over a target's knobs, on times that are noisy. It knows no device.

A sweep times every change of one knob once, beside the incumbent. That only nominates: a change is
taken when it has beaten the incumbent over several laps, by more than those laps differ.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import fmean, geometric_mean, stdev
from typing import Protocol

from attnc.tuned.settings import Choices, Settings, defaults_of, spelled

LEAST_GAIN = math.log(1.01)
_LAPS = 4
# Student's t for four laps: a change of no worth passes once in twenty, if it has the least gain.
_STANDARD_ERRORS = 2.35
# Candidates that share one timing of the incumbent, which runs in their midst.
_HEAT = 4

# Microseconds, for each batch.
Times = Sequence[float]


class Track(Protocol):
    def expect(self, candidates: Sequence[Settings]) -> None:
        """These are likely to be timed soon, in this order."""

    def lap(self, contenders: Sequence[Settings], incumbent: Settings) -> list[Times | None]:
        """Times them in turn on each batch. None is for one that does not build or is wrong.

        Raises if that is the `incumbent`, which is among them.
        """


def neighbours(choices: Choices, of: Settings) -> list[tuple[str, Settings]]:
    """Each with the knob that it changes. Every knob has a turn before any has a second."""
    now = defaults_of(choices) | dict(of)
    moves = [(rank, knob, v) for knob, values in choices.items() for rank, v in enumerate(values)]
    moves.sort(key=lambda move: move[0])
    return [(knob, now | {knob: value}) for _, knob, value in moves if value != now[knob]]


def search(
    choices: Choices, track: Track, out_of_time: Callable[[], bool], earlier: Settings | None = None
) -> tuple[Settings, bool]:
    """The best settings, which are empty for the default, and whether the search ran to its end.

    `earlier` challenges first, so that a search goes on from where the last one stopped.
    """
    defaults = defaults_of(choices)
    best: Settings = earlier if earlier and _beats(earlier, {}, track) else {}
    seen = {spelled(defaults), spelled(best)}
    while True:
        fresh = [each for each in neighbours(choices, best) if spelled(each[1]) not in seen]
        seen |= {spelled(candidate) for _, candidate in fresh}
        moves, complete = _nominate(fresh, best, track, out_of_time)
        start = best
        for done, (knob, value) in enumerate(moves):
            if done and out_of_time():
                return best, False
            # Compiling is slow beside timing, so it goes ahead as if every change were taken.
            now = defaults | dict(best)
            track.expect(list(accumulate(moves[done:], _moved, initial=now))[1:])
            candidate = now | {knob: value}
            seen.add(spelled(candidate))
            if _beats(candidate, best, track):
                best = candidate
        if best is start or not complete:
            return best, complete


def laps(candidate: Settings, incumbent: Settings, track: Track, count: int) -> list[list[Times]]:
    """The pair's times in each lap; empty if the candidate fails.

    A card's clock falls as it works, so the two take turns to go first.
    """
    pairs = []
    for lap in range(count):
        order = -1 if lap % 2 else 1
        new, old = track.lap([candidate, incumbent][::order], incumbent)[::order]
        if new is None or old is None:
            return []
        pairs.append([new, old])
    return pairs


def _moved(settings: dict[str, int], move: tuple[str, int]) -> dict[str, int]:
    return settings | dict([move])


def _nominate(
    candidates: Sequence[tuple[str, Settings]],
    incumbent: Settings,
    track: Track,
    out_of_time: Callable[[], bool],
) -> tuple[list[tuple[str, int]], bool]:
    """The best value of each knob that seems to gain, best first; and whether all were timed."""
    gains, complete = [], True
    for first in range(0, len(candidates), _HEAT):
        if out_of_time():
            complete = False
            break
        track.expect([settings for _, settings in candidates[first:]])
        heat = candidates[first : first + _HEAT]
        contenders, middle = [settings for _, settings in heat], len(heat) // 2
        times = track.lap([*contenders[:middle], incumbent, *contenders[middle:]], incumbent)
        old = times.pop(middle)
        for (knob, settings), new in zip(heat, times, strict=True):
            if new and old and (gain := _gain(new, old)) > LEAST_GAIN / 2:
                gains.append((gain, knob, settings[knob]))
    moves: dict[str, int] = {}
    for _, knob, value in sorted(gains, reverse=True):
        moves.setdefault(knob, value)
    return list(moves.items()), complete


def _beats(candidate: Settings, incumbent: Settings, track: Track) -> bool:
    gains: list[float] = []
    while len(gains) < _LAPS:
        pairs = laps(candidate, incumbent, track, 2)
        gains += [_gain(new, old) for new, old in pairs]
        if not pairs or fmean(gains) <= LEAST_GAIN:
            return False
    return fmean(gains) > _STANDARD_ERRORS * stdev(gains) / math.sqrt(len(gains))


def _gain(new: Times, old: Times) -> float:
    return math.log(geometric_mean(old) / geometric_mean(new))
