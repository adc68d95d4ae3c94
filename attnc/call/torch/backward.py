"""An eager backward pass on torch tensors, whose forward call has passed every check."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnc.call import dispatch, slots
from attnc.call.narrowing import checked_lengths, narrow
from attnc.call.torch.tensors import no_transform
from attnc.call.wording import number, wrong
from attnc.codegen.backward import lower_backward
from attnc.dsl.errors import InputError, KernelError, TargetError
from attnc.dsl.ir import Type, Variant
from attnc.targets.base import BackwardKernels, Target

_SCALES = "k_scale", "v_scale"


class Backward:
    """Of the packed call on unpaged keys or, if the variant is dense, of the dense call."""

    def __init__(self, variant: Variant, named: Target | None) -> None:
        self._variant, self._named = variant, named
        self._kernels: dict[torch.device, BackwardKernels] = {}
        self._read = {each.name: each for each in variant.read_inputs}
        self._ints = [name for name, each in self._read.items() if each.type is Type.I32]
        self._moving = {each.name for each in lower_backward(variant).inputs}

    def wanted(self, names: Iterable[str]) -> list[str]:
        """Of keywords that need a gradient, those that have one. Raises if the call has none."""
        variant = self._variant
        remedy = "train with op.dense, for which the cache's format plays no part"
        if not variant.has_plain_cache:
            expected = f"`layout = split` and `kv_dtype = {variant.dtype}`, for a gradient"
            got = f"`layout = {variant.layout}` and `kv_dtype = {variant.kv_dtype}`"
            raise wrong("k_cache", expected, got, remedy)
        for name in (names := list(names)):
            if name in _SCALES:
                remedy = "multiply the keys or values by it instead, or detach it"
                raise wrong(name, "a scale that needs no gradient", "one that does", remedy)
        return [name for name in names if name in self._moving]

    def targets(self, on: torch.device) -> list[Target]:
        return dispatch.with_backward(self._named, on, self._variant)

    def kernels(self, on: torch.device) -> BackwardKernels:
        if on not in self._kernels:
            self._kernels.setdefault(on, self._first_that_fits(on))
        return self._kernels[on]

    def _first_that_fits(self, on: torch.device) -> BackwardKernels:
        target: Any
        refusals = []
        for target in self.targets(on):
            try:
                kernels: BackwardKernels = target.backward_kernels(self._variant, on)
                return kernels
            except KernelError:
                raise
            except TargetError as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def gradients(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        results: tuple[Tensor, Tensor],
        d_results: tuple[Tensor, Tensor | None],
        wanted: tuple[str, ...],
        given: dict[str, Any],
    ) -> list[Tensor]:
        """Of `q`, `k`, any `v`, and then `wanted`, each in its own tensor's shape and dtype.

        `given` has the call's keywords, and unless it is dense `cu_q_lens` and `kv_lens`.
        """
        (q, _, _), (out, lse), (d_out, d_lse) = tensors, results, d_results
        sources = [x for x in (*tensors, *map(given.get, wanted)) if x is not None]
        if not lse.numel() or not (self._variant.dense or len(given["kv_lens"])):
            return [torch.zeros_like(x) for x in sources]
        if d_out.stride(-1) != 1:
            d_out = torch.empty_like(out).copy_(d_out)
        if d_lse is not None and d_lse.stride() != lse.stride():
            d_lse = torch.empty_like(lse).copy_(d_lse)

        if self._variant.slot_sources:
            given = dict(given)
            if self._variant.dense:
                slots.fill_dense(self._variant, given, tensors[1])
            else:
                slots.fill(self._variant, given, None, given["kv_starts"])
        kernels, keywords = self.kernels(q.device), self._keywords(q, given)
        fixed = self._variant.batch_invariant or torch.are_deterministic_algorithms_enabled()
        d_q, d_k, d_v, by_name = kernels.backward(
            *tensors, results, (d_out, d_lse), wanted, fixed, **keywords
        )
        found = [x for x in (d_q, d_k, d_v) if x is not None]
        return found + [by_name[n].reshape(given[n].shape).to(given[n].dtype) for n in wanted]

    def _keywords(self, q: Tensor, given: dict[str, Any]) -> dict[str, Any]:
        """As the forward kernels had them, less the hints."""
        keywords = {name: given[name] for name in self._read}
        if self._variant.dense:
            narrow(self._ints, keywords, q, False)
        else:
            keywords["kv_lens"] = checked_lengths(self._ints, keywords, given["kv_lens"], False)
            own = "cu_q_lens", "kv_starts", "key_range", *_SCALES
            keywords |= {name: given[name] for name in own if name in given}
        for name, value in keywords.items():
            is_float = name in _SCALES or (name in self._read and self._read[name].type is Type.F32)
            if is_float and not isinstance(value, Tensor):
                keywords[name] = number(name, value, "a number or a tensor")
        return keywords


def conformed(found: Tensor, promised: Tensor) -> Tensor:
    """A gradient in the form that a compiler was told of."""
    forms = [(x.shape, x.stride(), x.dtype, x.device) for x in (found, promised)]
    return found if forms[0] == forms[1] else promised.copy_(found)


def no_transforms(d_out: Tensor | None, d_lse: Tensor | None) -> None:
    for name, value in ("d_out", d_out), ("d_lse", d_lse):
        if value is None:
            continue
        no_transform(name, value)
        if torch._C._functorch.is_legacy_batchedtensor(value):
            remedy = "go back once for each, without `is_grads_batched` or `vectorize`"
            raise wrong(name, "one gradient", "a batch of them", remedy)


def no_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise InputError("attention has no second derivative: its gradients cannot be differentiated")
