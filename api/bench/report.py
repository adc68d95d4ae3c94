"""The table, printed a line at a time so that an interrupted run keeps what it measured."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.markup import escape

from attnc.bench.results import CaseResult, Measurement, Summary

if TYPE_CHECKING:
    from attnc.bench.floor import Ceilings

GROUP_TITLES = {"standard": "Standard attention", "latent": "Latent attention (MLA)"}


class JsonLines:
    """One object a line: the environment, then each case, then the summary."""

    def start(
        self,
        cases: Sequence[str],
        rivals: Sequence[str],
        environment: Mapping[str, str],
        ceilings: Ceilings,
        absent: Mapping[str, str],
    ) -> None:
        self._print({"environment": environment, "ceilings": asdict(ceilings), "absent": absent})

    def case(self, result: CaseResult) -> None:
        self._print(result.as_json())

    def finish(self, summaries: Mapping[str, Summary]) -> None:
        self._print({"summary": {name: asdict(summary) for name, summary in summaries.items()}})

    def _print(self, record: Mapping[str, Any]) -> None:
        print(json.dumps(record), flush=True)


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

    def finish(self, summaries: Mapping[str, Summary]) -> None:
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

    def _row(self, name: str, cells: Sequence[str]) -> str:
        widths = (max(len(title), 8) + 1 for title in self._titles)
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
        return escape(name.ljust(self._name_width)) + "".join(aligned)


def _cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return "-"
    return f"{measurement.us:.1f}" if measurement.status == "ok" else measurement.status


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
