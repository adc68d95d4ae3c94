"""A target's plan, with a record of the call that it serves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnc.call.arrays import Arrays
from attnc.call.tracing import plan_number
from attnc.call.wording import describe, wrong


@dataclass(eq=False, slots=True, weakref_slot=True)
class Plan(ABC):
    """What `Op.plan` returns: pass it as `plan=`, or as `out=` to refresh it."""

    op: object
    arrays: Arrays = field(repr=False)
    tokens: int
    requests: int
    max_q_len: int | None
    splits: int | None
    has_key_range: bool
    # The target's own plan; None for an empty batch.
    work: Any = field(default=None, repr=False)
    # What the plan was made from, by name: for `check=True`, and for a call with no `key_range`.
    copies: dict[str, Any] = field(default_factory=dict, repr=False)
    scalars: dict[str, Any] = field(default_factory=dict, repr=False)
    # Stands for the plan in a graph of torch's.
    number: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.number = plan_number(self)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A copy has scratch of its own, so it must not answer to the original's number."""
        for name, value in state[1].items():
            setattr(self, name, value)
        self.number = plan_number(self)

    @property
    def device(self) -> Any:
        return self.arrays.device

    @abstractmethod
    def remember(self, arguments: Mapping[str, object]) -> None:
        """Keeps numbers, and the arrays that `is_copied` names."""

    def require_fresh(self, arguments: Mapping[str, object]) -> None:
        """Waits for the device."""
        for name, then in (self.copies | self.scalars).items():
            now = self._listed(name, arguments[name])
            if not np.array_equal(self._listed("plan", then), now, equal_nan=True):
                raise wrong(
                    "plan",
                    f"a plan made from this call's `{name}`",
                    "one made from other values",
                    "refresh it with op.plan(..., out=plan)" if self.device else "plan again",
                )

    def _listed(self, name: str, value: Any) -> Any:
        if isinstance(value, float):
            return [float(np.float32(value))]
        return [value] if isinstance(value, int) else self.arrays.read(name, value).ravel().tolist()


def is_copied(name: str, shape: Sequence[int]) -> bool:
    """Tables of inputs may be large, so only ranges, vectors and scalars are."""
    return len(shape) <= 1 or name == "key_range" or math.prod(shape) == 1


def require_match(
    name: str,
    plan: object,
    op: object,
    arrays: Arrays,
    tokens: int,
    requests: int,
    has_key_range: bool,
) -> None:
    if not isinstance(plan, Plan):
        raise wrong(name, "a plan from op.plan(...)", describe(plan))
    if plan.op is not op:
        raise wrong(name, f"a plan made by this op, {op!r}", f"one made by another, {plan.op!r}")
    if plan.arrays is not arrays:
        raise wrong(name, f"a plan on {arrays}", f"one on {plan.arrays}")
    if plan.tokens != tokens or plan.requests != requests:
        raise wrong(
            name,
            f"a plan for tokens={tokens} and requests={requests}",
            f"one for tokens={plan.tokens} and requests={plan.requests}",
        )
    if plan.has_key_range != has_key_range:
        expected, got = ("with", "without") if has_key_range else ("without", "with")
        raise wrong(name, f"a plan made {expected} `key_range`, like this call", f"one made {got}")
