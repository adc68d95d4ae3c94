"""`attnc runs`."""

from dataclasses import asdict
from pathlib import Path

from attnc import targets
from attnc.call.loading import open_spec
from attnc.cli import options
from attnc.cli.options import argument
from attnc.cli.output import finish
from attnc.dsl.errors import AttncError
from attnc.specs import bundled_blocks
from attnc.verify import device_runs
from attnc.verify.device_runs import DeviceRun


def runs(
    file: Path = argument("FILE", "Written by `attnc verify --record`."),
    as_json: bool = options.JSON,
) -> None:
    """Say of each recorded run on a device whether today's source is the one that ran."""
    recorded = device_runs.read(file)
    states = [_state(run, file.parent) for run in recorded]
    if not as_json:
        width = max((len(run.variant) for run in recorded), default=0)
        for run, state in zip(recorded, states, strict=True):
            target = f"{run.target} {run.architecture}".strip()
            print(f"{state:7}  {run.variant:{width}}  {target}  ran on {run.device}, {run.date}")
        print(f"{states.count('current')} of {len(states)} ran today's source")
    found = [asdict(run) | {"state": state} for run, state in zip(recorded, states, strict=True)]
    finish(as_json, passed=set(states) <= {"current"}, runs=found)


def _state(run: DeviceRun, folder: Path) -> str:
    """A run is "gone" if its spec, its block or its target no longer gives any source."""
    try:
        program, _ = open_spec(run.spec if run.spec in bundled_blocks() else folder / run.spec)
        variant = program.variant(run.variant, run.overrides)
        today = device_runs.source_hash(targets.get(run.target), variant)
    except AttncError:
        return "gone"
    return "current" if today == run.source_sha256 else "changed"
