"""A whole run: search each variant in turn, then verify the winners together and store them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from statistics import geometric_mean

import torch

from attnc.bench.suite import Batch
from attnc.call import dispatch
from attnc.dsl.errors import AttncError, TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Target, Tunable
from attnc.tune.results import BatchTimes, Result
from attnc.tune.search import laps, neighbours, search
from attnc.tune.tasks import Tasks
from attnc.tune.trials import QUICK_TIMER, Subject, Trials
from attnc.tuned import store
from attnc.tuned.settings import Settings, defaults_of, spelled
from attnc.tuned.stored import device_name
from attnc.workers import Workers, describe, has_faulted

_FINAL_LAPS = 4
# About a sweep's candidates; each worker imports torch.
_MOST_JOBS = 16


def default_jobs() -> int:
    """One core is left to launch the kernels that are timed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 1, 1), _MOST_JOBS)


def subject_of(
    variant: Variant, batches: Mapping[str, Batch], named: Target | None, device: torch.device
) -> Subject | str:
    """Or why there is nothing to tune. None stands for `auto`."""
    target = named or dispatch.fastest(device, variant)
    if variant.is_indexer:
        return "it is an indexer, and the workloads time attention"
    if not isinstance(target, Tunable):
        return f"the {target.name} target has no knobs"
    target.toolchain()
    architecture = target.architecture(device)
    choices = target.choices(variant, architecture)
    if not neighbours(choices, {}):
        return f"the {target.name} target has no knobs for it on {architecture}"
    return Subject(variant, batches, target, device, architecture, choices)


def tune_all(
    subjects: Sequence[Subject],
    path: Path,
    seconds: float,
    jobs: int,
    show: Callable[[Result], None],
) -> tuple[list[Result], list[AttncError]]:
    """Each search has `seconds`. Only a fault of the device stops the other variants' too."""
    store.require_room(path)
    earlier = {each.subject: each.settings for each in (store.read(path) if path.exists() else ())}
    searched: list[tuple[Subject, Result]] = []
    errors: list[AttncError] = []
    with Workers(jobs if jobs > 1 else 0) as workers:
        tasks = Tasks(workers)
        for index, subject in enumerate(subjects):
            # The next variant compiles while this one is timed.
            for each in subjects[index : index + 2]:
                first_sweep = [settings for _, settings in neighbours(each.choices, {})]
                tasks.start(each.builds([{}, *first_sweep]))
            start = earlier.get(_tuning(subject, {}).subject)
            try:
                result = _search(subject, tasks, seconds, start)
            except Exception as error:  # a kernel that faults raises all sorts
                errors.append(_failure(subject, error))
                if has_faulted():
                    lost = TargetError("an earlier kernel faulted; tune it in a run of its own")
                    errors += (_failure(each, lost) for each in subjects[index + 1 :])
                    break
            else:
                searched.append((subject, result))
                show(result)

        # Verifying uses the device, so it waits for the last timing.
        with suppress(RuntimeError):  # a fault has been reported, and workers are not hurt by it
            torch.cuda.empty_cache()
        tasks.start([s.verification(r.settings) for s, r in searched if r.settings])
        results = []
        for subject, result in searched:
            tuning = _tuning(subject, result.settings)
            if not result.settings:
                if tuning.subject in earlier:
                    store.put(path, tuning)
            elif fault := tasks.fault(subject.verification(result.settings)):
                errors.append(
                    TargetError(
                        f"the fastest schedule of `{result.variant}`, {spelled(result.settings)}, "
                        f"failed verification and was not stored: {fault}"
                    )
                )
            else:
                store.put(path, tuning, ratio=round(result.ratio, 3), date=date.today().isoformat())
                result = replace(result, stored=True)
            results.append(result)
    return results, errors


def _search(subject: Subject, tasks: Tasks, seconds: float, earlier: Settings | None) -> Result:
    started = time.monotonic()
    trials = Trials(subject, tasks, QUICK_TIMER)
    # The budget starts once the default runs, so that a cold start cannot use it up.
    (untuned,) = trials.lap([{}], {})
    assert untuned is not None
    deadline = time.monotonic() + seconds
    best, complete = search(subject.choices, trials, lambda: time.monotonic() > deadline, earlier)

    tuned = untuned
    if pairs := laps(best, {}, trials, _FINAL_LAPS) if best else []:
        tuned, untuned = (
            [geometric_mean(times) for times in zip(*side, strict=True)]
            for side in zip(*pairs, strict=True)
        )
    if geometric_mean(tuned) >= geometric_mean(untuned):
        best, tuned = {}, untuned
    return Result(
        variant=subject.variant.name,
        target=subject.target.name,
        device=device_name(subject.device),
        architecture=subject.architecture,
        defaults=defaults_of(subject.choices),
        settings=dict(best),
        batches=tuple(map(BatchTimes, subject.batches, untuned, tuned)),
        timed=trials.timed,
        refused=trials.refused,
        complete=complete,
        seconds=time.monotonic() - started,
    )


def _tuning(subject: Subject, settings: Settings) -> store.Tuning:
    place = device_name(subject.device), subject.architecture
    return store.Tuning(subject.variant.listing, subject.target.name, *place, dict(settings))


def _failure(subject: Subject, error: Exception) -> TargetError:
    if isinstance(error, torch.OutOfMemoryError):
        reason = "its batches do not fit the device's memory together; pick fewer with --case"
    else:
        reason = str(error) if isinstance(error, AttncError) else describe(error)
    return TargetError(f"cannot tune `{subject.variant.name}` on {subject.target.name}: {reason}")
