"""A target's plan, with the shape of the calls that it serves."""

from dataclasses import dataclass, field
from typing import Any

from attnc.call.arrays import Arrays, Turns
from attnc.call.tracing import plan_number

# What is not an array, nor made anew for a copy.
STATIC_FIELDS = ("maker", "arrays", "tokens", "requests", "max_q_len", "splits", "has_key_range")


@dataclass(eq=False, slots=True, weakref_slot=True)
class Plan:
    """What `Op.plan` returns: pass it as `plan=`, or as `out=` to refresh it."""

    maker: Any
    arrays: Arrays = field(repr=False)
    tokens: int
    requests: int
    max_q_len: int | None
    splits: int | None
    has_key_range: bool
    # The target's own plan. With None, each call plans for itself.
    work: Any = field(default=None, repr=False)
    turns: Turns = field(init=False, repr=False)
    # Stands for the plan in a graph of torch's.
    number: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.turns, self.number = self.arrays.turns(), plan_number(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy holds no work until it is refreshed, as other kernels may be the ones to run."""
        return Plan, tuple(getattr(self, name) for name in STATIC_FIELDS)

    @property
    def device(self) -> Any:
        return self.arrays.device
