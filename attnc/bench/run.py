"""Time and check one case: our kernel, then each rival, on the same tensors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnc.bench.floor import count_work
from attnc.bench.indexer import IndexJudge, index_launch
from attnc.bench.problem import Problem, make_problem
from attnc.bench.results import CaseResult, Ceilings, Measurement
from attnc.bench.rivals import Rival, contenders
from attnc.bench.suite import Case
from attnc.bench.tables import with_tables
from attnc.bench.timing import Launch, Timer, time_graph
from attnc.call.op import Op
from attnc.dsl import reference
from attnc.verify.tolerance import compare_out, yardsticks
from attnc.workers import describe

SAMPLED_ROWS = 24
# Rivals are not held to our tolerance, since dropping a fast one would flatter us. This only
# catches one that computes something else: bf16 rounding alone gives about 0.003.
RIVAL_ERROR = 0.02


def problem_of(case: Case, op: Op, device: torch.device) -> Problem:
    problem = make_problem(op.variant, case.batch, device)
    return with_tables(problem, case.figures) if case.figures else problem


def our_launch(op: Op, problem: Problem, planned: bool = True, **options: Any) -> Launch:
    """A layer's call. If `planned`, the step's plan is made here and not by the call."""
    tokens, variant = len(problem.q), problem.variant
    if variant.is_indexer:
        return index_launch(op, problem)
    options = {"max_q_len": max(problem.batch.q_lens), **options, **problem.inputs}
    if planned:
        table = problem.block_table if problem.batch.plans_with_table else None
        lengths = problem.cu_q_lens, problem.kv_lens
        options["plan"] = op.plan(*lengths, tokens=tokens, block_table=table, **options)
    out = problem.q.new_empty(tokens, variant.heads, variant.value_dim)
    return lambda: op(*problem.arguments, out=out, return_lse=False, **options)


class Judge:
    """The reference's answer on rows spread through the batch."""

    def __init__(self, problem: Problem) -> None:
        self._tokens = len(problem.q)
        spread = torch.arange(SAMPLED_ROWS) * (self._tokens - 1) // (SAMPLED_ROWS - 1)
        self.rows = spread.unique().to(problem.q.device)

        def attend(q: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
            arguments = problem.variant, q, *problem.arguments[1:]
            return reference.attention(
                *arguments, inputs=problem.inputs, rows=self.rows, precision=precision
            )

        (self._exact, _), (self._plain, _) = yardsticks(problem.variant, problem.q, attend)
        self._in_e4m3 = problem.variant.e4m3_products

    def error(self, out: Tensor) -> float:
        """The worst row's relative error; NaN if the output has one."""
        distance = (self._sample(out) - self._exact).flatten(1).norm(dim=1)
        size = self._exact.flatten(1).norm(dim=1)
        return float((distance / torch.where(size > 0, size, 1)).max())

    def fault_of_ours(self, out: Tensor) -> str | None:
        if not out.isfinite().all():
            return "the output is not all finite"
        comparison = compare_out(self._sample(out), self._exact, self._plain, self._in_e4m3)
        if comparison.passed:
            return None
        sample, *place = comparison.index
        return str(replace(comparison, index=(int(self.rows[sample]), *place)))

    def fault_of_rival(self, out: Tensor) -> str | None:
        return too_far(self.error(out))

    def _sample(self, out: Tensor) -> Tensor:
        return out.reshape(self._tokens, *self._exact.shape[1:])[self.rows]


def run_case(
    case: Case,
    op: Op,
    rivals: Iterable[Rival],
    ceilings: Ceilings,
    device: torch.device,
    timer: Timer = time_graph,
) -> CaseResult:
    """`op` is compiled from `case.spec`."""
    problem = problem_of(case, op, device)
    judge = IndexJudge(problem) if op.variant.is_indexer else Judge(problem)
    work = count_work(problem)

    def measure(
        prepare: Callable[[], Launch], find_fault: Callable[[Tensor], str | None]
    ) -> Measurement:
        def attempt() -> tuple[float, float, str | None]:
            timing = timer(prepare())
            return timing.us, judge.error(timing.out), find_fault(timing.out)

        return measured(attempt)

    def measure_rival(rival: Rival) -> Measurement:
        assert case.figures is not None and rival.prepare is not None
        if (reason := absence(rival)) is not None:
            return Measurement("absent", detail=reason)
        prepare = partial(rival.prepare, rival.load(), problem, case.figures)
        return measure(prepare, judge.fault_of_rival)

    return CaseResult(
        case=case.name,
        latent=op.variant.latent,
        flops=work.flops,
        bytes=work.bytes,
        floor_us=ceilings.floor_us(work),
        ours=measure(partial(our_launch, op, problem), judge.fault_of_ours),
        ours_with_planning=measure(partial(our_launch, op, problem, False), judge.fault_of_ours),
        rivals={rival.name: measure_rival(rival) for rival in contenders(case, rivals)},
        part=case.part,
        baseline=case.baseline,
    )


def measured(attempt: Callable[[], tuple[float, float, str | None]]) -> Measurement:
    """`attempt` gives a kernel's time, its error, and what is wrong with its output."""
    try:
        us, error, fault = attempt()
    except Exception as failure:  # one kernel's refusal must not end the table
        return Measurement("failed", detail=describe(failure))
    finite_error = error if math.isfinite(error) else None
    return Measurement("wrong" if fault else "ok", us, finite_error, fault or "")


def too_far(error: float) -> str | None:
    """A rival's fault, if it has one."""
    return None if error <= RIVAL_ERROR else f"a row's relative error is {error:.3g}"


def absence(rival: Rival) -> str | None:
    """Why the rival cannot be imported, if it cannot."""
    try:
        rival.load()
    except Exception as failure:  # a binary for another torch or driver raises all sorts
        return describe(failure)
    return None
