"""Verifies one variant on one target."""

import os
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from attnc import targets
from attnc.call import dispatch
from attnc.call.loading import Spec, make_op, open_spec
from attnc.call.op import Op
from attnc.dsl import SpecFile
from attnc.dsl.errors import AttncError, InputError, KernelError, SpecError, TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Reach, Target, Tunable
from attnc.tuned import stored
from attnc.tuned.settings import spelled
from attnc.verify import suite
from attnc.verify.analysis import constants, treats_heads_alike
from attnc.verify.attention import Outcome, check_batch
from attnc.verify.batch import Batch
from attnc.verify.case import OPERATIONS, Case, parse_case
from attnc.verify.device_runs import source_hash
from attnc.verify.gradients import check_gradients
from attnc.verify.large import large_cases
from attnc.verify.operations import check_append, check_merge_states, check_to_slots
from attnc.verify.picks import check_picks
from attnc.verify.report import Failure, Report
from attnc.verify.shrink import shrink


def verify(
    spec: Spec | SpecFile,
    name: str | None = None,
    *,
    target: str | Target = "triton",
    overrides: Mapping[str, object] | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    case: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    tuned: bool = True,
    dense: bool = True,
) -> Report:
    """Run cases made from the spec, up to the first that disagrees with the reference.

    `device` is a GPU if the target can use one. `case` runs that case alone and does not shrink it.
    `progress` is told how many cases are done, and of how many. With `tuned`, what runs is the
    schedule that `attnc.load` would take: a stored one, if there is one. `dense` includes
    `op.dense` and the backward pass, whose kernels are other builds.
    """
    started = time.perf_counter()
    block = _Block(spec, name, overrides)
    named = dispatch.named(target)
    on = choose_device(device, named)
    chosen = named or dispatch.fastest(on, block.variant())
    # No stored schedule is for the dense call, or for the backward pass.
    tuning, dense_runner = None, _Runner(block, chosen, on, seed)
    if tuned and (tuning := stored.for_device(chosen, block.variant(), on)):
        chosen = stored.applied(tuning, chosen, block.variant())
    elif not tuned and isinstance(chosen, Tunable) and targets.is_listed(chosen):
        chosen = chosen.tuned({})
    runner = _Runner(block, chosen, on, seed)
    variant = runner.op(0).variant

    def run(each: Case | str) -> Outcome:
        is_untuned = isinstance(each, Case) and (each.dense or each.gradients)
        return (dense_runner if is_untuned else runner).run(each)

    cases: list[Case | str]
    large: list[Case] = []
    backward: list[Case] = []
    if case is None:
        tiles = chosen.tile_shapes(variant, on)
        calls = suite.make_cases(variant, tiles, runner.budget, seed, runner.drops_heads)
        large = large_cases(variant, tiles, runner.budget, runner.drops_heads)
        cases = [*calls, *OPERATIONS, *large]
        if dense:
            cases += suite.dense_cases(variant, tiles, runner.budget, runner.drops_heads)
        if dense and dispatch.has_backward(chosen):
            backward = suite.gradient_cases(variant, tiles, runner.budget, seed, runner.drops_heads)
            cases += backward
        notes = suite.limits(variant, calls + large, runner.budget)
    else:
        cases, notes = [parse_case(case)], []
        suite.require_meaningful(variant, cases[0])
    if tuning:
        notes.append(f"with the stored schedule {spelled(tuning.settings)}")

    worst, failure, done = 0.0, None, 0
    for each in cases:
        if progress:
            progress(done, len(cases))
        try:
            outcome = run(each)
        except TargetError as error:
            if isinstance(error, KernelError) or each not in (*large, *backward, "append_large"):
                raise
            notes.append(f"case {each} was left out: {error}")
            continue
        done += 1
        if outcome.fault:
            if case is None and isinstance(each, Case):
                each, outcome = shrink(each, outcome, run)
            options = "--device", str(on), "--seed", str(seed), "--case", str(each)
            failure = Failure(str(each), outcome.fault, block.command(chosen, *options))
            break
        worst = max(worst, outcome.ratio)
    return Report(
        variant=variant.name,
        target=chosen.name,
        reach=Reach.CPU if on.type == "cpu" else Reach.DEVICE,
        device=stored.device_name(on),
        cases=done,
        worst=worst,
        seconds=time.perf_counter() - started,
        notes=tuple(notes),
        failure=failure,
        architecture=_kind_of_kernel(chosen, on),
        source_sha256="" if on.type == "cpu" else source_hash(chosen, variant),
    )


def _kind_of_kernel(target: Any, on: torch.device) -> str:
    """Empty unless the target has several for one device: those that it builds without one."""
    return target.architecture(on) if hasattr(target, "built_instead") else ""


def build(
    spec: Spec | SpecFile,
    name: str | None = None,
    *,
    architecture: str,
    target: str | Target = "triton",
    overrides: Mapping[str, object] | None = None,
) -> Report:
    """What can be checked for an absent device: that the kernels, shared ones too, compile."""
    started = time.perf_counter()
    block = _Block(spec, name, overrides)
    variant = block.variant()
    chosen = targets.get(target) if isinstance(target, str) else target
    kernels, failure, notes = 0, None, list[str]()
    try:
        kernels = sum(len(chosen.build(each, architecture)) for each in (variant, None))
        if dispatch.has_backward(chosen) and not variant.is_indexer:
            kernels += _build_backward(chosen, variant, architecture, notes)
    except AttncError:
        raise
    except Exception as error:
        command = block.command(chosen, "--arch", architecture)
        failure = Failure(architecture, f"{type(error).__name__}: {error}", command)
    return Report(
        variant=variant.name,
        target=chosen.name,
        reach=Reach.BUILT,
        device=architecture,
        cases=kernels,
        worst=0.0,
        seconds=time.perf_counter() - started,
        notes=tuple(notes),
        failure=failure,
    )


def _build_backward(target: Any, variant: Variant, architecture: str, notes: list[str]) -> int:
    """That of the packed call or, if the cache has no gradient, that of the dense one."""
    reason = f"the {target.name} target builds it only on a device"
    if hasattr(target, "build_backward"):
        trained = variant if variant.has_plain_cache else variant.for_dense()
        try:
            return len(target.build_backward(trained, architecture))
        except KernelError:
            raise
        except TargetError as limit:
            reason = str(limit)
    notes.append(f"the backward pass was left out: {reason}")
    return 0


def choose_device(device: str | torch.device | None, target: Target | None = None) -> torch.device:
    on_gpu = target is None or dispatch.takes_gpu_tensors(target)
    if device is None:
        device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    try:
        on = torch.device(device)
    except RuntimeError:
        raise InputError(f"`device`: expected cpu, cuda or cuda:N, got {device!r}") from None
    if on.type == "cpu":
        if target is not None and (instead := dispatch.built_instead(target)):
            raise TargetError(
                f"the {target.name} target runs only on a GPU; use --arch {instead[0]} to build "
                "without one"
            )
        return torch.device("cpu")
    if on.type == "xpu" and (on.index or 0) < torch.xpu.device_count():
        return torch.device("xpu", on.index or 0)
    if target is not None and not on_gpu and on.type != "xpu":
        raise TargetError(f"the {target.name} target does not run on {on}; use --device cpu")
    if on.type != "cuda" or (on.index or 0) >= torch.cuda.device_count():
        raise TargetError(
            f"there is no device {on} to run on; use --device cpu, or --arch to build without one"
        )
    return torch.device("cuda", torch.cuda.current_device() if on.index is None else on.index)


class _Block:
    """A block of a spec, as the command line would name it."""

    def __init__(
        self, spec: Spec | SpecFile, name: str | None, overrides: Mapping[str, object] | None
    ) -> None:
        self.program, implied = (spec, None) if isinstance(spec, SpecFile) else open_spec(spec)
        self.spec = spec.source.name if isinstance(spec, SpecFile) else os.fspath(spec)
        self.name, self.overrides = name or implied, dict(overrides or {})

    def variant(self, **more: int) -> Variant:
        return self.program.variant(self.name, self.overrides | more)

    def command(self, target: Target, *options: str) -> str:
        words = ["attnc", "verify", self.spec]
        if (block := self.variant().name) != self.spec:
            words += ["--name", block]
        for name, value in self.overrides.items():
            words += ["--set", f"{name}={value}"]
        return shlex.join([*words, "--target", target.name, *options])


@dataclass
class _Runner:
    block: _Block
    target: Target
    device: torch.device
    seed: int
    _ops: dict[int, Op] = field(default_factory=dict)

    def op(self, kv_heads: int) -> Op:
        """0 stands for all the heads."""
        if kv_heads not in self._ops:
            fewer = {}
            if kv_heads:
                fewer = {"heads": kv_heads * self.op(0).variant.group, "kv_heads": kv_heads}
            self._ops[kv_heads] = make_op(self.block.variant(**fewer), self.target)
        return self._ops[kv_heads]

    @property
    def budget(self) -> suite.Budget:
        if self.device.type != "cpu":
            return suite.DEVICE
        return suite.JAX if dispatch.takes_jax(self.target) else suite.CPU

    @cached_property
    def drops_heads(self) -> bool:
        """Not if the spec works out other fields from them, as in `head_dim = 4096 // heads`."""
        full = self.op(0).variant
        if not self.budget.small or full.kv_heads == 1:
            return False
        try:
            smaller = [self.op(kv_heads).variant for kv_heads in (1, 2)]
        except SpecError:
            return False
        sizes = {(v.head_dim, v.value_dim, v.page, *constants(v)) for v in (full, *smaller)}
        return len(sizes) == 1 and treats_heads_alike(full)

    def run(self, case: Case | str) -> Outcome:
        op = self.op(case.kv_heads if isinstance(case, Case) else 0)
        try:
            if isinstance(case, Case):
                call = check_gradients if case.gradients else check_batch
                call = check_picks if op.variant.is_indexer else call
                return call(op, Batch(op.variant, case, self.seed, self.device))
            if case == "append":
                return check_append(op, self.seed, self.device)
            if case == "append_large":
                narrow = self.op(int(self.drops_heads))
                return check_append(narrow, self.seed, self.device, self.budget.gap)
            check = check_merge_states if case == "merge_states" else check_to_slots
            return check(self.target, op.variant, self.seed, self.device)
        except AttncError:
            raise
        except Exception as error:
            # A kernel that does not compile, or that faults, has failed this case.
            fault = f"{type(error).__name__}: {error}"
            return Outcome(fault=fault, device_may_be_lost=self.device.type != "cpu")
