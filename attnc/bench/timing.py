"""Stopwatches: the median of many runs, with the L2 cache flushed in between."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from platform import python_version

import torch
from torch import Tensor

from attnc.dsl.errors import TargetError

Launch = Callable[[], Tensor]


@dataclass(frozen=True)
class Timing:
    us: float
    out: Tensor  # what the timed runs wrote


Timer = Callable[[Launch], Timing]


def require_gpu(command: str = "bench") -> torch.device:
    if not torch.cuda.is_available():
        raise TargetError(
            f"`attnc {command}` times kernels on a GPU, and torch {torch.__version__} finds none "
            "here. Run it on a machine with a GPU and a CUDA build of torch; "
            "`attnc verify` checks the kernels without one."
        )
    return torch.device("cuda", torch.cuda.current_device())


def time_graph(launch: Launch, milliseconds: int = 100) -> Timing:
    """Capture `launch`, which returns its output, and replay it for about that long."""
    from triton.testing import do_bench

    launch()  # compilation cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = launch()
    # Only the replays can mend this, so checking `out` checks the work that was timed.
    out.fill_(float("nan") if out.is_floating_point() else -2)
    median = do_bench(graph.replay, warmup=20, rep=milliseconds, return_mode="median")
    return Timing(1e3 * median, out)


def time_eager(step: Callable[[], object], milliseconds: int = 100) -> float:
    """In microseconds. The host's time counts wherever the device has to wait for it."""
    from triton.testing import do_bench

    return 1e3 * float(do_bench(step, warmup=20, rep=milliseconds, return_mode="median"))


def environment(device: torch.device) -> dict[str, str]:
    """What a reader needs in order to repeat a measurement."""
    found = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "python": python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    for package in ("attnc", "triton", "vllm", "flashinfer-python"):
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found
