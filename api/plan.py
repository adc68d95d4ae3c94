"""A target's plan, with a record of the call that it serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnc.arguments import describe, wrong


@dataclass(eq=False, slots=True)
class Plan:
    """What `Op.plan` returns: pass it as `plan=`, or as `out=` to refresh it."""

    op: object
    device: torch.device
    tokens: int
    requests: int
    max_q_len: int | None
    splits: int | None
    has_key_range: bool
    # The target's own plan; None for an empty batch.
    work: Any = field(default=None, repr=False)
    # A copy, for the calls that leave it out.
    key_range: Tensor | None = field(default=None, repr=False)
    # What the plan was made from, for `check=True`: the tensors' sizes by name, their values end to
    # end, and the Python scalars. The copy is one launch, so a captured graph refreshes it too.
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _values: Tensor | None = field(default=None, repr=False)
    _scalars: dict[str, object] = field(default_factory=dict, repr=False)
    # An outgrown buffer is kept, as a captured graph may still write to it.
    _buffers: list[Tensor] = field(default_factory=list, repr=False)

    def remember(self, arguments: Mapping[str, object]) -> None:
        """Tables of inputs may be large, so only lengths, ranges and int vectors are copied."""
        parts = {
            name: value.reshape(-1)
            for name, value in arguments.items()
            if isinstance(value, Tensor)
            and value.dtype is torch.int32
            and (value.dim() <= 1 or name == "key_range")
        }
        sizes = {name: part.shape[0] for name, part in parts.items()}
        if self._values is None or sizes != self._sizes:
            self._sizes, self._values = sizes, self._room(sum(sizes.values()))
            if self.has_key_range:
                self.key_range = self._parts()["key_range"].view(self.requests, 2)
        torch.cat(tuple(parts.values()), out=self._values)
        self._scalars = {n: v for n, v in arguments.items() if isinstance(v, int | float)}

    def _room(self, size: int) -> Tensor:
        # A plan may be refreshed outside the inference mode in which it was made.
        with torch.inference_mode(False):
            if not self._buffers or len(self._buffers[-1]) < size:
                self._buffers.append(torch.empty(2 * size, dtype=torch.int32, device=self.device))
            return self._buffers[-1][:size]

    def _parts(self) -> dict[str, Tensor]:
        assert self._values is not None
        parts = torch.split(self._values, list(self._sizes.values()))
        return dict(zip(self._sizes, parts, strict=True))

    def require_fresh(self, arguments: Mapping[str, object]) -> None:
        """Waits for the device."""
        for name, then in (self._parts() | self._scalars).items():
            before, now = (torch.as_tensor(v).reshape(-1).tolist() for v in (then, arguments[name]))
            if before != now:
                raise wrong(
                    "plan",
                    f"a plan made from this call's `{name}`",
                    "one made from other values",
                    "refresh it with op.plan(..., out=plan)",
                )


def require_match(
    name: str,
    plan: object,
    op: object,
    device: torch.device,
    tokens: int,
    requests: int,
    has_key_range: bool,
) -> None:
    if not isinstance(plan, Plan):
        raise wrong(name, "a plan from op.plan(...)", describe(plan))
    if plan.op is not op:
        raise wrong(name, f"a plan made by this op, {op!r}", f"one made by another, {plan.op!r}")
    if plan.device != device:
        raise wrong(name, f"a plan on {device}", f"one on {plan.device}")
    if plan.tokens != tokens or plan.requests != requests:
        raise wrong(
            name,
            f"a plan for tokens={tokens} and requests={requests}",
            f"one for tokens={plan.tokens} and requests={plan.requests}",
        )
    if plan.has_key_range != has_key_range:
        expected, got = ("with", "without") if has_key_range else ("without", "with")
        raise wrong(name, f"a plan made {expected} `key_range`, like this call", f"one made {got}")
