"""Checks a layer's results and gradients against the reference, on sampled rows.

A key's gradient sums over all rows, which the reference would take minutes for. So our backward
pass also runs once with a `d_out` that is zero outside the sample, and is then checked whole.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attnc.bench.run import Judge, too_far
from attnc.bench.training.problem import Attend, Layer
from attnc.dsl import reference
from attnc.dsl.reference import Gradients
from attnc.verify.tolerance import compare_gradients

Results = tuple[Tensor, Gradients | None]  # `out`, and after a backward pass the gradients


class TrainingJudge:
    def __init__(self, layer: Layer) -> None:
        self._layer, self._forward = layer, Judge(layer.packed)
        self._rows = rows = self._forward.rows
        self._sampled_d_out = torch.zeros_like(layer.d_out)
        at = rows // layer.q.shape[2], slice(None), rows % layer.q.shape[2]
        self._sampled_d_out[at] = layer.d_out[at]
        arguments = layer.packed.variant, layer.q, layer.k, layer.v
        expected = partial(
            reference.dense_gradients, *arguments, d_out=layer.d_out, inputs=layer.inputs, rows=rows
        )
        self._exact = self._by_token(expected())
        self._plain = self._by_token(expected(precision=layer.q.dtype))
        self._sizes = self._by_token(expected(sizes=True))

    def error(self, results: Results) -> float:
        """The worst row's relative error, in `out` or in `q`'s gradient; NaN if one has a NaN."""
        out, found = results
        error = self._forward.error(_tokens_first(out))
        if found is None:
            return error
        distance = (self._sample(found.q) - self._exact.q).norm(dim=1)
        # Where a row sees few keys, its gradient may cancel to nothing.
        size = self._exact.q.norm(dim=1)
        size = size.maximum(size.median())
        errors = distance / torch.where(size > 0, size, 1)
        return float(errors.maximum(errors.new_tensor(error)).max())

    def fault_of_ours(self, attend: Attend, results: Results) -> str | None:
        out, found = results
        if (fault := self._forward.fault_of_ours(_tokens_first(out))) or found is None:
            return fault
        if not all(
            x.isfinite().all() for x in (*found[:3], *found.inputs.values()) if x is not None
        ):
            return "the gradients are not all finite"
        _, of_sample = self._layer.both(attend, self._sampled_d_out)
        got = self._by_token(of_sample._replace(q=found.q))
        worst = compare_gradients(out.dtype, got, self._exact, self._plain, self._sizes)
        if worst.passed:
            return None
        if worst.name == "d_q":
            worst = replace(worst, index=(int(self._rows[worst.index[0]]), worst.index[1]))
        return str(worst)

    def fault_of_rival(self, attend: Attend, results: Results) -> str | None:
        return too_far(self.error(results))

    def _by_token(self, found: Gradients) -> Gradients:
        """As for `out`, a token's heads share a bound."""
        d_v = None if found.v is None else _tokens_first(found.v).flatten(1)
        return Gradients(
            self._sample(found.q), _tokens_first(found.k).flatten(1), d_v, found.inputs
        )

    def _sample(self, d_q: Tensor) -> Tensor:
        return _tokens_first(d_q)[self._rows].flatten(1)


def _tokens_first(x: Tensor) -> Tensor:
    return x.detach().transpose(1, 2).flatten(0, 1)
