"""Compile in parallel before timing, which must be serial: the compilers keep caches on disk."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

import torch

import attnc
from attnc.bench.problem import make_problem
from attnc.bench.rivals import Rival, contenders, find_rivals
from attnc.bench.run import describe, our_launch
from attnc.bench.suite import Case

# Room for one process's CUDA context and tensors, a rival's copy of the cache included.
_BYTES_PER_JOB = 6 << 30


def affordable_jobs(device: torch.device, cores: int) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return max(1, min(cores, free // _BYTES_PER_JOB))


def warm_caches(
    cases: Sequence[Case],
    target: str,
    rivals: Sequence[Rival],
    device: torch.device,
    jobs: int,
    on_progress: Callable[[str], None] = lambda words: None,
) -> list[str]:
    """Run every kernel that compiles once, in `jobs` processes. Returns what went wrong.

    Nothing is lost by a failure here: the timed run compiles the kernel itself, or reports it.
    """
    tasks: dict[tuple[str | None, str], list[Case]] = defaultdict(list)
    for case in cases:
        tasks[None, case.spec].append(case)
        for rival in contenders(case, rivals):
            if not rival.prebuilt:
                # An unpaged kernel is compiled for its lengths, a paged one for its variant.
                tasks[rival.name, case.spec if rival.paged else case.name].append(case)
    problems = []
    with ProcessPoolExecutor(min(jobs, len(tasks)), mp_context=get_context("spawn")) as pool:
        futures = {
            pool.submit(_run_once, group, target, rival, device): (rival or "ours", group[0].name)
            for (rival, _), group in reversed(tasks.items())
        }
        for done, future in enumerate(as_completed(futures), 1):
            if (error := future.exception()) is not None:
                kernel, case_name = futures[future]
                problems.append(f"{kernel} on {case_name}: {error}")
            on_progress(f"Compiled {done} of {len(futures)}")
    return problems


def _run_once(cases: list[Case], target: str, rival_name: str | None, device: torch.device) -> None:
    try:
        op = attnc.compile(cases[0].spec, target=target)
        for case in cases:
            problem = make_problem(op.variant, case.batch, device)
            if rival_name is None:
                our_launch(op, problem)()
                our_launch(op, problem, planned=False)()
            else:
                assert case.figures is not None
                (rival,) = find_rivals([rival_name])
                rival.prepare(rival.load(), problem, case.figures)()
            del problem
            torch.cuda.empty_cache()
    except Exception as error:
        # A compiler's exception may not survive pickling, which would break the whole pool.
        raise RuntimeError(describe(error)) from None
