"""The table, printed a line at a time so that an interrupted run keeps what it measured."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from rich.console import Console
from rich.markup import escape

from attnc.bench.results import CaseResult, Measurement, Ratio, Summary

if TYPE_CHECKING:
    from attnc.bench.floor import Ceilings

GROUP_TITLES = {
    "standard": "Standard attention",
    "latent": "Latent attention (MLA)",
    "all": "All cases",
    "drawn": "Drawn batches",
    "masks": "Masks that no rival has built in",
    "sparse": "The indexer",
}


class Report(Protocol):
    def start(
        self,
        cases: Sequence[str],
        rivals: Sequence[str],
        environment: Mapping[str, str],
        ceilings: Ceilings,
        absent: Mapping[str, str],
    ) -> None: ...

    def case(self, result: CaseResult) -> None: ...

    def finish(self, summaries: Mapping[str, Summary], ratios: Sequence[Ratio] = ()) -> None: ...


class Several:
    """Gives each of some reports the same run."""

    def __init__(self, *reports: Report) -> None:
        self._reports = reports

    def start(self, *arguments: Any, **keywords: Any) -> None:
        for report in self._reports:
            report.start(*arguments, **keywords)

    def case(self, result: CaseResult) -> None:
        for report in self._reports:
            report.case(result)

    def finish(self, summaries: Mapping[str, Summary], ratios: Sequence[Ratio] = ()) -> None:
        for report in self._reports:
            report.finish(summaries, ratios)


class JsonLines:
    """One object a line: the environment, then each case, then the summary."""

    def __init__(self, file: TextIO | None = None, command: str = "") -> None:
        self._file, self._command = file, command

    def start(
        self,
        cases: Sequence[str],
        rivals: Sequence[str],
        environment: Mapping[str, str],
        ceilings: Ceilings,
        absent: Mapping[str, str],
    ) -> None:
        head = {"environment": environment, "ceilings": asdict(ceilings), "absent": absent}
        self._print({**head, "command": self._command})

    def case(self, result: CaseResult) -> None:
        self._print(result.as_json())

    def finish(self, summaries: Mapping[str, Summary], ratios: Sequence[Ratio] = ()) -> None:
        means = {name: asdict(summary) for name, summary in summaries.items()}
        self._print({"summary": means, "ratios": list(map(asdict, ratios))})

    def _print(self, record: Mapping[str, Any]) -> None:
        print(json.dumps(record), file=self._file, flush=True)


class Table:
    def start(
        self,
        cases: Sequence[str],
        rivals: Sequence[str],
        environment: Mapping[str, str],
        ceilings: Ceilings,
        absent: Mapping[str, str],
    ) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._rivals = rivals
        self._name_width = max(map(len, ["case", *cases]))
        self._titles = ["floor", "ours", "+planning", *rivals, "speed-up", "error"]
        versions = [f"{name} {value}" for name, value in environment.items() if name != "device"]
        self._console.print(f"{environment['device']}: {', '.join(versions)}", markup=False)
        self._console.print(
            f"Floor: {ceilings.launch_us:.1f} us a launch, plus operations at "
            f"{ceilings.flops_per_us / 1e6:.0f} TFLOP/s or bytes at "
            f"{ceilings.bytes_per_us / 1e6:.2f} TB/s, whichever takes longer."
        )
        for name, reason in absent.items():
            self._console.print(f"{name} is absent: {reason}", style="yellow", markup=False)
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
                self._console.print(f"  {name} {measurement.status}: {escape(measurement.detail)}")

    def finish(self, summaries: Mapping[str, Summary], ratios: Sequence[Ratio] = ()) -> None:
        if summaries:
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
            self._console.print(line, markup=False)
        if ratios:
            self._console.print("\nAgainst our own time", style="bold")
        for ratio in ratios:
            line = f"{ratio.case}: {relative(ratio.time)} {ratio.baseline}"
            if ratio.time_with_planning:
                line += f"; with planning, {relative(ratio.time_with_planning)} that"
            self._console.print(line, markup=False)

    def _row(self, name: str, cells: Sequence[str]) -> str:
        widths = (max(len(title), 8) + 1 for title in self._titles)
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        return escape(name.ljust(self._name_width)) + "".join(aligned)


def relative(time: float | None, sign: str = "x") -> str:
    """Words that come before the baseline's name."""
    if time is None:
        return "cannot be compared with"
    return f"{1 / time:.2f}{sign} the speed of" if time < 1 else f"{time:.2f}{sign} the time of"


def _cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return "-"
    return f"{measurement.us:.1f}" if measurement.status == "ok" else measurement.status


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
