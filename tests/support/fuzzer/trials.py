"""Runs a spec's calls on one target, beside the reference."""

import traceback
import warnings
from dataclasses import dataclass

import attnc
from attnc.verify.attention import Outcome, check_batch
from attnc.verify.case import Case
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
        # After a kernel faults, every later call on that device fails too.
        self.device_may_be_lost = False

    def cases(self, count):
        size = 1 if self.device.type == "cpu" else 8
        calls = [draw_case(self.op.variant, self.seed, index, size) for index in range(count)]
        return [*calls, "append"]

    def run(self, case):
        variant = self.op.variant
        try:
            if case == "append":
                return check_append(self.op, self.seed, self.device)
            check = check_picks if variant.is_indexer else check_batch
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
