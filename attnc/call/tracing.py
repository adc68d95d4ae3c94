"""Whether torch is tracing a call, and names for the objects that a graph cannot hold."""

from itertools import count
from sys import modules
from typing import Any
from weakref import WeakValueDictionary

from attnc import targets
from attnc.dsl.ir import Variant
from attnc.targets.base import Target

# Targets that were passed as objects, and that no name would find.
_UNLISTED: dict[str, Target] = {}
PLANS: WeakValueDictionary[int, Any] = WeakValueDictionary()
# torch compiles for 0 and for 1 apart from all other ints.
_plan_numbers = count(2)


def is_traced(value: object) -> bool:
    """True under `torch.compile`, and of the stand-ins that `torch.export` and `make_fx` pass."""
    torch = modules.get("torch")
    if torch is None:
        return False
    # Not `is_compiling`, which is also true in every other thread while one compiles.
    if torch.compiler.is_dynamo_compiling():
        return True
    return type(value) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(value)


def is_training(q: object) -> bool:
    """Spares most calls that need a gradient the checks that would find that out."""
    return getattr(q, "requires_grad", False) and modules["torch"].is_grad_enabled()


def spec_key(variant: Variant) -> str:
    """The spec on one line. Inductor writes an operator's arguments into comments of its source."""
    return "; ".join(filter(None, map(str.strip, variant.listing.splitlines()))).replace("{;", "{")


def target_key(target: str | Target) -> str:
    if isinstance(target, str):
        return target
    if targets.is_listed(target):
        return target.name
    key = f"object at {id(target):#x}"
    _UNLISTED[key] = target
    return key


def keyed_target(key: str) -> str | Target:
    return _UNLISTED.get(key, key)


def plan_number(plan: object) -> int:
    """A new number, under which `PLANS` has the plan for as long as it lives."""
    number = next(_plan_numbers)
    PLANS[number] = plan
    return number
