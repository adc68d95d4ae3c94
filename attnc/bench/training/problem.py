"""A training case's tensors, laid out as a layer's projections give them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnc.bench.problem import Problem, make_problem
from attnc.bench.suite import Case
from attnc.dsl.ir import Type, Variant
from attnc.dsl.reference import Gradients

# Of `q`, `k` and `v`. It records its graph.
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class Layer:
    """Tensors are [batch, heads, length, dim], and views of [batch, length, heads, dim]."""

    packed: Problem  # the same call with a page for each request, which shares `inputs`
    q: Tensor
    k: Tensor
    v: Tensor | None
    d_out: Tensor
    learned: dict[str, Tensor]  # the inputs that need a gradient

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self.packed.inputs

    def forward(self, attend: Attend) -> Tensor:
        return attend(self.q, self.k, self.v)

    def both(self, attend: Attend, d_out: Tensor | None = None) -> tuple[Tensor, Gradients]:
        out, d_out = self.forward(attend), self.d_out if d_out is None else d_out
        leaves = [x for x in (self.q, self.k, self.v, *self.learned.values()) if x is not None]
        d_q, d_k, *rest = torch.autograd.grad(out, leaves, d_out, materialize_grads=True)
        d_v = None if self.v is None else rest.pop(0)
        return out, Gradients(d_q, d_k, d_v, dict(zip(self.learned, rest, strict=True)))


def layer_of(case: Case, variant: Variant, device: torch.device) -> Layer:
    shape = batch, length = len(case.batch.q_lens), case.batch.q_lens[0]
    packed = make_problem(replace(variant.for_dense(), page=length), case.batch, device)
    if case.mods and case.mods.documents:
        doc = torch.repeat_interleave(torch.tensor(case.mods.documents))[:length]
        packed.inputs["doc"] = doc.to(device, torch.int32).repeat(batch, 1)
    floats = (each.name for each in variant.read_inputs if each.type is Type.F32)
    learned = {name: packed.inputs[name].requires_grad_() for name in floats}

    def leaf(by_token: Tensor) -> Tensor:
        return by_token.transpose(1, 2).requires_grad_()

    q, k = leaf(packed.q.unflatten(0, shape)), leaf(packed.unpaged(packed.k_cache))
    v = None if packed.v_cache is None else leaf(packed.unpaged(packed.v_cache))
    d_out = packed.q.new_empty(*shape, variant.heads, variant.value_dim)
    d_out.normal_(generator=torch.Generator(device).manual_seed(1))
    return Layer(packed, q, k, v, d_out.transpose(1, 2), learned)
