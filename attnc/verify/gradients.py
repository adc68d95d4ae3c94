"""Runs one case of the backward pass, and compares it with the reference."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnc.call.op import Op
from attnc.dsl import reference
from attnc.dsl.ir import Type
from attnc.dsl.reference import Gradients
from attnc.verify.attention import Outcome, dense_call, poisoned_allocations
from attnc.verify.batch import Arguments, Batch
from attnc.verify.layouts import bits, place
from attnc.verify.tolerance import compare_gradients


def check_gradients(op: Op, batch: Batch) -> Outcome:
    """Adding in a fixed order and in any order may be different kernels, so both run."""
    variant, clean = batch.variant, batch.clean
    q: Any = clean.positional[0]
    draw = partial(torch.randn, generator=batch.generator, device=batch.device)
    d_out = draw((*q.shape[:2], variant.value_dim)).to(q.dtype)
    d_lse = draw((variant.heads, len(q)))
    hostile = batch.hostile()
    run = partial(_differentiated, op, batch, hostile, (place(d_out, batch.case.layout), d_lse))
    with poisoned_allocations():
        fixed = run()
        # Only a device runs programs in an order that varies.
        again = fixed if batch.device.type == "cpu" else run()

    # As in the forward pass, listed keys go a row at a time, which is slow on a GPU.
    if variant.keys is not None:
        clean, d_out, d_lse = clean.on_cpu(), d_out.cpu(), d_lse.cpu()
    keywords: dict[str, Any] = {"d_out": d_out, "d_lse": d_lse, "wanted": fixed.inputs}
    keywords |= {**clean.keywords, "inputs": clean.inputs}
    positional: Any = clean.positional
    expected = partial(reference.gradients, variant, *positional, **keywords)
    yardsticks = expected(), expected(precision=q.dtype), expected(sizes=True)
    found = (compare_gradients(q.dtype, got, *yardsticks) for got in (fixed, run()))
    worst = max(found, key=lambda each: each.ratio)
    if not worst.passed:
        return Outcome(worst.ratio, str(worst))
    if not all(map(torch.equal, _bits(fixed), _bits(again))):
        return Outcome(worst.ratio, "deterministic mode gave other gradients the second time")
    return Outcome(worst.ratio)


@torch.enable_grad()
def _differentiated(
    op: Op, batch: Batch, given: Arguments, d_results: tuple[Tensor, Tensor]
) -> Gradients:
    def leaf(x: Any) -> Any:
        return (
            None if x is None else torch.as_tensor(x, device=batch.device).detach().requires_grad_()
        )

    q, k, v = map(leaf, given.positional[:3])
    floats = (each.name for each in batch.variant.read_inputs if each.type is Type.F32)
    inputs = {name: leaf(given.inputs[name]) for name in floats}
    given = replace(
        given, positional=(q, k, v, *given.positional[3:]), inputs=given.inputs | inputs
    )
    if batch.case.dense:
        results = dense_call(op, batch.case, given)
    else:
        results = op(*given.positional, return_lse=True, **given.keywords, **given.inputs)
    leaves = [x for x in (q, k, v, *inputs.values()) if x is not None]
    d_q, d_k, *rest = torch.autograd.grad(results, leaves, d_results, materialize_grads=True)
    d_v = None if v is None else rest.pop(0)
    return Gradients(d_q, d_k, d_v, dict(zip(inputs, rest, strict=True)))


def _bits(found: Gradients) -> list[Tensor]:
    return [bits(x) for x in (found.q, found.k, found.v, *found.inputs.values()) if x is not None]
