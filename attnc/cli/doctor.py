"""`attnc doctor`."""

import platform
import tempfile
from importlib import metadata
from typing import Any

from attnc import targets
from attnc.call.dispatch import built_instead, takes_gpu_tensors
from attnc.call.loading import require_torch
from attnc.cli import options
from attnc.cli.output import finish, progress_bar
from attnc.dsl import parse
from attnc.dsl.errors import TargetError
from attnc.specs import bundled_blocks
from attnc.targets import cache
from attnc.targets.base import Target

_PROBE = "attention probe { heads = 2; kv_heads = 1; head_dim = 16 }"


def doctor(as_json: bool = options.JSON) -> None:
    """Show what this machine can build and run, by running a small kernel on each device."""
    with progress_bar() as bar:
        bar.add_task("trying each target", total=None)
        devices = _devices()
        found = [_examine(name, devices) for name in targets.names()]
    facts: dict[str, Any] = {
        "attnc": metadata.version("attnc"),
        "python": platform.python_version(),
        "cache": {"path": str(cache.root()), "problem": _cache_problem()},
        "devices": devices,
        "bundled": list(bundled_blocks()),
        "targets": found,
    }
    if not as_json:
        _show(facts)
    finish(as_json, **facts)


def _devices() -> dict[str, str]:
    """By their names in torch."""
    try:
        require_torch()
    except TargetError:
        return {}
    import torch

    devices = {"cpu": platform.machine()}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    return devices


def _examine(name: str, devices: dict[str, str]) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "name": name,
        "generates": False,
        "toolchain": None,
        "builds_for": [],
        "runs_on": [],
        "problems": [],
    }
    try:
        target = targets.get(name)
        facts["generates"] = bool(target.shared_sources())
        facts["toolchain"] = target.toolchain()
    except TargetError as error:
        facts["problems"].append(str(error))
        return facts
    facts["builds_for"] = list(target.architectures)
    for device in devices:
        if built_instead(target) if device == "cpu" else not takes_gpu_tensors(target):
            continue
        if problem := _try(target, device):
            facts["problems"].append(f"on {device}: {problem}")
        else:
            facts["runs_on"].append(device)
    return facts


def _try(target: Target, device: str) -> str | None:
    from attnc.verify import verify

    try:
        failure = verify(parse(_PROBE), target=target, device=device, case="2:19").failure
    except TargetError as error:
        return str(error)
    return failure.message if failure else None


def _cache_problem() -> str | None:
    try:
        cache.root().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.root()).close()
    except OSError as error:
        return f"{error.strerror}; set ATTNC_CACHE_DIR to a folder that you can write to"
    return None


def _show(facts: dict[str, Any]) -> None:
    def row(label: str, text: str) -> None:
        print(f"{label:10} {text}")

    row("attnc", f"{facts['attnc']} on Python {facts['python']}")
    row("cache", ": ".join(filter(None, facts["cache"].values())))
    devices = [f"{name} ({kind})" for name, kind in facts["devices"].items()]
    row("devices", ", ".join(devices) or "none without PyTorch")
    row("bundled", " ".join(facts["bundled"]))
    print()
    for target in facts["targets"]:
        lines = [target["toolchain"]] if target["toolchain"] else []
        if target["generates"]:
            lines.append("generates source")
        if target["builds_for"]:
            lines.append(f"builds for {', '.join(target['builds_for'])}")
        if target["runs_on"]:
            lines.append(f"runs on {', '.join(target['runs_on'])}")
        for index, line in enumerate(lines + target["problems"]):
            row("" if index else target["name"], line)
