"""Time and check one training case: our kernels, then each rival, on the same tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from attnc.bench.floor import count_work
from attnc.bench.results import CaseResult, Ceilings, Measurement, Work
from attnc.bench.rivals import Rival, contenders
from attnc.bench.run import absence, measured
from attnc.bench.suite import Case
from attnc.bench.timing import time_eager
from attnc.bench.training.cases import lines
from attnc.bench.training.judge import Results, TrainingJudge
from attnc.bench.training.problem import Attend, Layer, layer_of
from attnc.call.op import Op
from attnc.dsl.ir import Variant
from attnc.workers import describe

_FindFault = Callable[[Attend, Results], str | None]


def run_training(
    case: Case,
    op: Op,
    rivals: Iterable[Rival],
    ceilings: Ceilings,
    device: torch.device,
    timer: Callable[[Callable[[], object]], float] = time_eager,
) -> list[CaseResult]:
    """A result for each of the case's `lines`. `op` is compiled from `case.spec`."""
    layer = layer_of(case, op.variant, device)
    judge, forward_work = TrainingJudge(layer), count_work(layer.packed)

    def measure(attend: Attend, find_fault: _FindFault, backward: bool) -> Measurement:
        def step() -> Results:
            return layer.both(attend) if backward else (layer.forward(attend), None)

        def attempt() -> tuple[float, float, str | None]:
            us, results = timer(step), step()
            return us, judge.error(results), find_fault(attend, results)

        return measured(attempt)

    def measure_rival(rival: Rival) -> tuple[Measurement, ...]:
        if (reason := absence(rival)) is not None:
            return (Measurement("absent", detail=reason),) * 2
        try:
            attend = _attend(case, op, layer, rival)
        except Exception as failure:
            return (Measurement("failed", detail=describe(failure)),) * 2
        return tuple(measure(attend, judge.fault_of_rival, both) for both in (False, True))

    measure_ours = partial(measure, _attend(case, op, layer, None), judge.fault_of_ours)
    ours = [measure_ours(False), measure_ours(True)]
    with _deterministic():
        ours.append(measure_ours(True))
    theirs = {rival.name: measure_rival(rival) for rival in contenders(case, rivals)}

    whole = _with_backward(forward_work, op.variant)
    return [
        CaseResult(
            case=line.name,
            latent=op.variant.latent,
            flops=work.flops,
            bytes=work.bytes,
            floor_us=ceilings.floor_us(work),
            # The dense call always plans for itself.
            ours=ours[n],
            ours_with_planning=ours[n],
            rivals={name: times[n] for name, times in theirs.items() if n < len(times)},
            part=line.part,
            baseline=line.baseline,
        )
        for n, (line, work) in enumerate(
            zip(lines(case), (forward_work, whole, whole), strict=True)
        )
    ]


def train_once(case: Case, op: Op, rival: Rival | None, device: torch.device) -> None:
    """Compiles all that `run_training` times of that rival, or with None of ours."""
    layer = layer_of(case, op.variant, device)
    attend = _attend(case, op, layer, rival)
    layer.both(attend)
    if rival is None:
        with _deterministic():
            layer.both(attend)


def _attend(case: Case, op: Op, layer: Layer, rival: Rival | None) -> Attend:
    if rival is None:
        dense: Attend = op.dense
        return partial(dense, **layer.inputs)
    assert rival.trainer is not None and case.mods is not None
    return rival.trainer.prepare(rival.load(), layer, case.mods)


def _with_backward(forward: Work, variant: Variant) -> Work:
    """It has three more products as wide as a key and two as wide as a value. It reads each tensor
    again, and moves its gradient.
    """
    keys, values = variant.head_dim, variant.value_dim
    return Work(forward.flops // (keys + values) * (4 * keys + 3 * values), 3 * forward.bytes)


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # Only a warning, as torch's own operators need not qualify: the checks use some.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warned)
