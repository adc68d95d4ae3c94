"""The table, printed a line at a time so that an interrupted run keeps what it measured."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from attnc.bench.results import CaseResult, Ceilings, Measurement, Summary, ratios, summarise
from attnc.bench.suite import CASES, TRAINING
from attnc.bench.training.cases import DETERMINISTIC, FORWARD
from attnc.targets.files import write

PART_TITLES = {
    CASES: "The workloads' cases",
    "drawn": "Drawn batches",
    "masks": "Masks that no rival has built in",
    "sparse": "Sparse attention",
    "fp8": "An fp8 cache",
    "context": "Ten times the context",
    "prefixes": "Shared prefixes",
    "trees": "Drawn trees of prefixes",
    FORWARD: "Training, forward",
    TRAINING: "Training, forward and backward",
    DETERMINISTIC: "Training, in deterministic mode",
}
# Of the means. Any part has one if some case of its own is not set against another.
GROUP_TITLES = PART_TITLES | {
    "standard": "Standard attention",
    "latent": "Latent attention (MLA)",
    "all": "All cases",
    "sparse": "The indexer",
}


@dataclass(frozen=True)
class Heading:
    """What is known before the first case."""

    cases: Sequence[str]
    rivals: Sequence[str]
    environment: Mapping[str, str]
    ceilings: Ceilings
    absent: Mapping[str, str]  # why each of the other rivals cannot be imported


class JsonLines:
    """One object a line: the environment, then each case, then the summary.

    A file is replaced at each line, so a run that is killed leaves its lines so far, all whole.
    """

    # How such a file starts. An empty one holds nothing to lose.
    MARK = rb'\{"environment": |\Z'

    def __init__(self, command: str, file: Path | None = None) -> None:
        self._command, self._file, self._text = command, file, ""

    def start(self, heading: Heading) -> None:
        facts = {name: asdict(heading)[name] for name in ("environment", "ceilings", "absent")}
        self._add(facts | {"command": self._command})

    def case(self, result: CaseResult) -> None:
        self._add(result.as_json())

    def finish(self, results: Sequence[CaseResult]) -> None:
        means = {name: asdict(summary) for name, summary in summarise(results).items()}
        self._add({"summary": means, "ratios": list(map(asdict, ratios(results)))})

    def _add(self, record: Mapping[str, Any]) -> None:
        if self._file is None:
            print(json.dumps(record), flush=True)
        else:
            self._text += json.dumps(record) + "\n"
            write(self._file, self._text)


class Table:
    def start(self, heading: Heading) -> None:
        environment, ceilings = heading.environment, heading.ceilings
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._rivals = heading.rivals
        self._name_width = max(map(len, ["case", *heading.cases]))
        self._titles = ["floor", "ours", "+planning", *heading.rivals, "speed-up", "error"]
        versions = [f"{name} {value}" for name, value in environment.items() if name != "device"]
        self._console.print(f"{environment['device']}: {', '.join(versions)}")
        self._console.print(
            f"Floor: {ceilings.launch_us:.1f} us a launch, plus operations at "
            f"{ceilings.flops_per_us / 1e6:.0f} TFLOP/s or bytes at "
            f"{ceilings.bytes_per_us / 1e6:.2f} TB/s, whichever takes longer."
        )
        for name, reason in heading.absent.items():
            self._console.print(f"{name} is absent: {reason}", style="yellow")
        self._console.print("Times are in microseconds; * marks the rival of a case.\n")
        self._console.print(self._row("case", self._titles), style="bold")

    def case(self, result: CaseResult) -> None:
        ours = {"ours": result.ours, "ours with planning": result.ours_with_planning}
        cells = [f"{result.floor_us:.1f}", *map(_cell, ours.values())]
        for name in self._rivals:
            cells.append(("*" if name == result.rival else "") + _cell(result.rivals.get(name)))
        error = result.ours.error
        cells += [_times(result.speedup), "-" if error is None else f"{error:.4f}"]
        self._console.print(self._row(result.case, cells), style=None if result.passed else "red")
        for name, measurement in {**ours, **result.rivals}.items():
            if measurement.status in ("wrong", "failed"):
                self._console.print(f"  {name} {measurement.status}: {measurement.detail}")

    def finish(self, results: Sequence[CaseResult]) -> None:
        if summaries := summarise(results):
            self._console.print("\nGeometric means", style="bold")
        for name, group in summaries.items():
            line = f"{GROUP_TITLES[name]}: {_times(group.over_floor)} the floor's time"
            if group.compared:
                line += (
                    f"; speed-up {_times(group.speedup)} "
                    f"({_times(group.speedup_with_planning)} with planning counted) "
                    f"on {group.compared} of {group.cases} cases; "
                    f"lowest {_times(group.slowest_speedup)}, {group.slowest_case}"
                )
            self._console.print(line)
            if len(group.by_rival) > 1:
                self._console.print(f"  {over_each(group)}")
        if pairs := ratios(results):
            self._console.print("\nAgainst our own time", style="bold")
        for ratio in pairs:
            line = f"{ratio.case}: {relative(ratio.time)} {ratio.baseline}"
            if ratio.time_with_planning:
                line += f"; with planning, {relative(ratio.time_with_planning)} that"
            self._console.print(line)

    def _row(self, name: str, cells: Sequence[str]) -> str:
        widths = (max(len(title), 8) + 1 for title in self._titles)
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        return name.ljust(self._name_width) + "".join(aligned)


Report = JsonLines | Table


def relative(time: float | None, sign: str = "x") -> str:
    """Words that come before the baseline's name."""
    if time is None:
        return "cannot be compared with"
    return f"{1 / time:.2f}{sign} the speed of" if time < 1 else f"{time:.2f}{sign} the time of"


def over_each(group: Summary, sign: str = "x") -> str:
    return ", ".join(
        f"{speedup:.2f}{sign} {name} on {cases}"
        for name, (cases, speedup) in group.by_rival.items()
    )


def _cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return "-"
    return f"{measurement.us:.1f}" if measurement.status == "ok" else measurement.status


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
