"""`merge_states` and `to_slots` on torch tensors."""

import torch
from torch import Tensor

from attnc.dsl.ir import DType
from attnc.targets.cuda import records
from attnc.targets.cuda.driver import Module
from attnc.targets.cuda.tiles import Limits

_DTYPES = {torch.float32: DType.F32, torch.float16: DType.F16, torch.bfloat16: DType.BF16}
_ROW_LANES = 8


class SharedKernels:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._merge = module.kernel("attnc_merge_states_kernel", Limits.threads)
        self._to_slots = module.kernel("attnc_to_slots_kernel", Limits.threads)
        self._pack_merge = records.MERGE.packer().pack
        self._pack_slots = records.SLOTS.packer().pack

    def merge_states(
        self,
        out_a: Tensor,
        lse_a: Tensor,
        out_b: Tensor,
        lse_b: Tensor,
        out: Tensor | None = None,
        lse_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        out = out_a.new_empty(out_a.shape) if out is None else out
        lse_out = lse_a.new_empty(lse_a.shape) if lse_out is None else lse_out
        tensors = out_a, lse_a, out_b, lse_b, out, lse_out
        arguments = self._pack_merge(
            records.MERGED_TYPES.index(_DTYPES[out.dtype]),
            *out.shape,
            *(value for tensor in tensors for value in (tensor.data_ptr(), *tensor.stride()[:2])),
        )
        blocks = -(-lse_out.numel() * _ROW_LANES // Limits.threads)
        self._module.launch(arguments, [(self._merge, blocks)])
        return out, lse_out

    def to_slots(
        self, picks: Tensor, request_of_row: Tensor, block_table: Tensor, page: int
    ) -> Tensor:
        slots = picks.new_empty(picks.shape)
        tensors = picks, request_of_row, block_table
        arguments = self._pack_slots(
            slots.data_ptr(),
            *(value for tensor in tensors for value in (tensor.data_ptr(), *tensor.stride())),
            *(*picks.shape, *block_table.shape, page),
        )
        self._module.launch(arguments, [(self._to_slots, -(-slots.numel() // Limits.threads))])
        return slots
