"""Torch tensors as the arguments of the backward pass's C entry points."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from attnc.codegen.backward import lower_backward
from attnc.dsl.ir import Variant
from attnc.targets.sycl import backward
from attnc.targets.sycl.kernels import Packer
from attnc.targets.sycl.runtime import Module


def _rows_like(x: Tensor) -> Tensor:
    made = torch.empty_like(x)
    return made if made.stride(-1) == 1 else x.new_empty(x.shape)


class Kernels:
    def __init__(self, variant: Variant, module: Module) -> None:
        self._variant, self._module, self._c = variant, module, backward.interface(variant)
        self._moving = {input.name: input for input in lower_backward(variant).inputs}

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        results: tuple[Tensor, Tensor],
        d_results: tuple[Tensor, Tensor | None],
        wanted: tuple[str, ...],
        deterministic: bool,
        /,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor, Tensor | None, dict[str, Tensor]]:
        variant, (out, lse), (d_out, d_lse) = self._variant, results, d_results
        d_q, d_k, d_v = _rows_like(q), _rows_like(k), None if v is None else _rows_like(v)
        shapes = {name: keywords[name].shape if self._moving[name].dims else () for name in wanted}
        d_inputs = {name: q.new_empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
        if variant.latent and keywords.get("v_scale") is None:
            keywords["v_scale"] = keywords.get("k_scale")

        tensors = {"q": q, "k_cache": k, "v_cache": v, "out": out, "d_out": d_out}
        tensors |= {"d_q": d_q, "d_k": d_k, "d_v": d_v}
        if variant.dense:
            requests, _, q_len, _ = q.shape
            counts = {"requests": requests, "tokens": requests * q_len}
            counts |= {"cu_q_lens": q_len, "kv_lens": k.shape[2]}
            tensors = {name: x.transpose(1, 2) for name, x in tensors.items() if x is not None}
        else:
            counts = {"requests": len(keywords["kv_lens"]), "tokens": len(q)}
        pack = Packer(keywords, **counts, **tensors, lse=lse, d_lse=d_lse)
        first = [deterministic, *([] if variant.dense else [len(k)])]
        first += [d_inputs[name].data_ptr() if name in wanted else 0 for name in self._moving]
        arguments = *pack(self._c.call, *first), *pack(self._c.inputs)

        entry, size = f"attnc_{variant.name}_backward", ctypes.c_size_t()
        self._module.call(f"{entry}_scratch_bytes", *arguments, ctypes.byref(size))
        scratch = q.new_empty(size.value, dtype=torch.uint8)
        self._module.call(entry, *arguments, ctypes.c_void_p(scratch.data_ptr()))
        return d_q, d_k, d_v, d_inputs
