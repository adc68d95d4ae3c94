"""Runs a spec's calls on one target, beside the reference."""

import traceback
import warnings
from dataclasses import dataclass, replace

import attnc
from attnc.call import dispatch
from attnc.verify.attention import Outcome, check_batch
from attnc.verify.case import Case
from attnc.verify.gradients import check_gradients
from attnc.verify.operations import check_append
from attnc.verify.picks import check_picks
from attnc.verify.shrink import shrink
from support.fuzzer.calls import WildBatch, draw_case
from support.fuzzer.specs import draw_spec

# A TPU cannot load f16, and XMX multiplies only 16-bit operands.
LACKS = {"pallas": "f16", "sycl_xmx": "f32"}


@dataclass(frozen=True)
class Fault:
    text: str
    name: str
    seed: int
    case: Case | str
    what: str

    def __str__(self):
        options = f"--target {self.name} --seed {self.seed} --specs 1 --case {self.case}"
        return f"{self.text}{self.what}\nrepeat it with: python tests/fuzz.py {options}"


class Trial:
    """One seed's spec, built once for a target. `name` is that target's in the command."""

    def __init__(self, name, target, device, seed):
        self.name, self.device, self.seed = name, device, seed
        self.text = draw_spec(seed, LACKS.get(name))
        with warnings.catch_warnings(action="ignore", category=attnc.SpecWarning):
            self.op = attnc.compile(self.text, target=target)
        self.has_backward = dispatch.has_backward(dispatch.named(target))
        # After a kernel faults, every later call on that device fails too.
        self.device_may_be_lost = False

    def cases(self, count, gradients=True):
        calls = self._drawn(count)
        if gradients and self.has_backward and not self.op.variant.is_indexer:
            calls += self.backward_cases(-(-count // 3))
        return [*calls, "append"]

    def backward_cases(self, count):
        return [self._backward(case) for case in self._drawn(count)]

    def _drawn(self, count):
        size = 1 if self.device.type == "cpu" else 8
        return [draw_case(self.op.variant, self.seed, index, size) for index in range(count)]

    def _backward(self, case):
        """Only the dense call has gradients whatever the cache's format."""
        data = "random" if case.data == "edges" else case.data
        if self.op.variant.has_plain_cache:
            unplanned = {"splits": 0, "prefix": 0, "plan": False, "max_q_len": False}
            return replace(case, data=data, **unplanned, gradients=True)
        request = max(case.requests, key=lambda each: each.q_len * each.kv_len)
        return Case((request,) * 2, data=data, layout=case.layout, dense=True, gradients=True)

    def run(self, case):
        variant = self.op.variant
        try:
            if case == "append":
                return check_append(self.op, self.seed, self.device)
            check = check_picks if variant.is_indexer else check_batch
            check = check_gradients if case.gradients else check
            return check(self.op, WildBatch(variant, case, self.seed, self.device))
        except Exception:
            # Every drawn spec and call is legal, so a refusal is a fault too.
            self.device_may_be_lost = self.device.type != "cpu"
            fault = traceback.format_exc(limit=-4).rstrip()
            return Outcome(fault=fault, device_may_be_lost=self.device_may_be_lost)

    def fault(self, case, shrinking=False):
        """None if the target agrees with the reference."""
        outcome = self.run(case)
        if not outcome.fault:
            return None
        if shrinking and isinstance(case, Case):
            case, outcome = shrink(case, outcome, self.run)
        return Fault(self.text, self.name, self.seed, case, outcome.fault)
