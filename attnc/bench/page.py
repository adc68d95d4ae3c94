"""One run's JSON lines as a section of a Markdown page. Needs no torch."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from attnc.bench.report import GROUP_TITLES, PART_TITLES, over_each, relative
from attnc.bench.results import CaseResult, Measurement, Ratio, Summary, ratios, summarise
from attnc.bench.suite import TRAINING
from attnc.dsl.errors import InputError

BEGIN, END = "<!-- attnc bench: begin -->", "<!-- attnc bench: end -->"
TIMES = "\N{MULTIPLICATION SIGN}"

_COLUMNS = ("Case", "Floor", "Ours", "With planning", "Against", "Its time", "Speed-up")
# A part with more cases that are set against our own time gets their mean, and not a line each.
_NAMED_PAIRS = 4


@dataclass(frozen=True)
class Run:
    command: str
    environment: Mapping[str, str]
    floor: str  # how the floor was worked out, in words
    results: Sequence[CaseResult]

    @property
    def parts(self) -> dict[str, list[CaseResult]]:
        """By title."""
        parts: dict[str, list[CaseResult]] = {}
        for result in self.results:
            parts.setdefault(PART_TITLES.get(result.part, result.part), []).append(result)
        return parts


def read_run(path: Path) -> Run:
    """A run that was cut short gives the cases that it finished."""
    try:
        head, *rest = map(json.loads, path.read_text(encoding="utf-8-sig").strip().splitlines())
        if any("environment" in record for record in rest):
            raise ValueError("it holds several runs, whose times cannot be compared")
        results = [CaseResult.from_json(record) for record in rest if "case" in record]
        if not results:
            raise ValueError("it has no cases")
        ceilings = head["ceilings"]
        floor = (
            f"{ceilings['launch_us']:.1f} µs for a launch, plus the work at "
            f"{ceilings['flops_per_us'] / 1e6:.0f} TFLOP/s or "
            f"{ceilings['bytes_per_us'] / 1e6:.2f} TB/s"
        )
        facts = {"device": head["environment"]["device"], **head["environment"]}
        return Run(head.get("command") or "attnc bench", facts, floor, results)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as problem:
        reason = f"it has no {problem}" if isinstance(problem, KeyError) else problem
        raise InputError(f"cannot read {path} as the JSON lines of one run: {reason}") from None


def with_section(page: Path, section: str) -> bytes:
    """The page with that between its markers, which a new page is given. Its other bytes stay."""
    held = page.read_bytes() if page.exists() else f"{BEGIN}\n{END}\n".encode()
    before, _, rest = held.partition(BEGIN.encode())
    _, found, after = rest.partition(END.encode())
    if not found:
        raise InputError(f"{page} has no place for the table: add the lines `{BEGIN}` and `{END}`")
    return before + f"{BEGIN}\n{section}\n{END}".encode() + after


def markdown(run: Run, picture: str | None = None) -> str:
    facts = [f"{name} {value}" for name, value in run.environment.items() if name != "device"]
    opening = (
        f"One run of `{run.command}` on {run.environment['device']}, with {', '.join(facts)}. "
        f"Times are in microseconds. The floor is {run.floor}. A speed-up is the other time ÷ "
        "ours; in brackets, our call plans for itself and shares no plan between layers."
    )
    blocks = [
        _wrapped(opening),
        "\n".join(_wrapped(f"- {line}", "  ") for line in _findings(run.results)),
        f"![Speed-up over the rival, for each case]({picture})" if picture else "",
        "\n".join(_table(run)),
    ]
    return "\n\n".join(block for block in blocks if block)


def _findings(results: Sequence[CaseResult]) -> Iterator[str]:
    for name, group in summarise(results).items():
        if group.compared:
            yield f"{GROUP_TITLES.get(name, name)}: {_means(group)}"
        if name == TRAINING and len(group.by_rival) > 1:
            yield f"Forward and backward, by rival: {over_each(group, TIMES)}."
    part_of, found = {result.case: result.part for result in results}, ratios(results)
    for part in dict.fromkeys(part_of.values()):
        yield from _pairs(part, [ratio for ratio in found if part_of[ratio.case] == part])
    lost = sorted((round(r.speedup, 2), r.case) for r in results if r.speedup)
    if words := ", ".join(f"{case} ({speedup:.2f})" for speedup, case in lost if speedup < 1):
        yield f"We lose: {words}."
    if words := ", ".join(result.case for result in results if not result.passed):
        yield f"Our kernel failed or was wrong on: {words}."
    if words := "; ".join(_wrong_rivals(results)):
        yield f"Not counted, as the output was wrong: {words}."


def _pairs(part: str, found: Sequence[Ratio]) -> Iterator[str]:
    times = {ratio.case: ratio.time for ratio in found if ratio.time}
    if len(times) <= _NAMED_PAIRS:
        yield from (f"{x.case}: {relative(x.time, TIMES)} {x.baseline}." for x in found)
        return
    mean, worst = geometric_mean(times.values()), max(times, key=times.__getitem__)
    yield (
        f"{PART_TITLES.get(part, part)}: **{mean:.2f}{TIMES}** the time of our own baseline, the "
        f"geometric mean over {len(times)}. The highest is {times[worst]:.2f}{TIMES}, {worst}."
    )


def _wrong_rivals(results: Sequence[CaseResult]) -> Iterator[str]:
    """Leaving one out can flatter us, so the reader gets its time."""
    for result in results:
        for name, rival in result.rivals.items():
            if rival.status == "wrong":
                yield f"{name} on {result.case}, in {rival.us:.0f} µs ({rival.detail})"


def _means(group: Summary) -> str:
    planning = group.speedup_with_planning
    counted = f" ({planning:.2f}{TIMES})" if planning else ""
    of_all = "" if group.compared == group.cases else f" of {group.cases}"
    return (
        f"**{group.speedup:.2f}{TIMES}**{counted}, the geometric mean over "
        f"{group.compared}{of_all}. The lowest is {group.slowest_speedup:.2f}{TIMES}, "
        f"{group.slowest_case}."
    )


def _table(run: Run) -> Iterator[str]:
    named = {result.case: result for result in run.results}
    against = {ratio.case: ratio for ratio in ratios(run.results)}
    baselines = {ratio.baseline for ratio in against.values()}
    yield _row(_COLUMNS)
    yield "|---|--:|--:|--:|---|--:|--:|"
    for title, part in run.parts.items():
        yield _row([f"**{title}**", *[""] * (len(_COLUMNS) - 1)])
        for result in part:
            other = ["", "", ""]
            if result.rival:
                speedups = _pair(result.speedup, result.speedup_with_planning)
                other = [result.rival, _us(result.rivals[result.rival]), speedups]
            elif ratio := against.get(result.case):
                times = ratio.time, ratio.time_with_planning
                speedups = _pair(*(time and 1 / time for time in times))
                baseline = named[ratio.baseline]
                other = [f"our {baseline.case.split('/')[-1]}", _us(baseline.ours), speedups]
            elif result.case in baselines and result.passed:
                continue  # its time is in its pair's row
            floor = f"{result.floor_us:.0f}" if result.floor_us else ""
            ours = _us(result.ours), _us(result.ours_with_planning)
            yield _row([result.case, floor, *ours, *other])


def _pair(shared: float | None, planning: float | None) -> str:
    if shared is None:
        return ""
    return f"{shared:.2f}" + (f" ({planning:.2f})" if planning else "")


def _us(measurement: Measurement) -> str:
    us = measurement.valid_us
    return measurement.status if us is None else f"{us:.{int(us < 100)}f}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _wrapped(words: str, indent: str = "") -> str:
    return textwrap.fill(
        words, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
