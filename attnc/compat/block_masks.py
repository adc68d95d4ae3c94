"""FlexAttention's block masks: attnc's is only a predicate, and torch's has tables."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnc.call.wording import describe, wrong
from attnc.compat.refusals import unsupported
from attnc.mods.recording import Mod


@dataclass(eq=False)
class BlockMask:
    mask_mod: Mod
    shape: tuple[int, int, int, int]
    BLOCK_SIZE: tuple[int, int]

    @property
    def seq_lengths(self) -> tuple[int, int]:
        return self.shape[2], self.shape[3]

    def to(self, device: object) -> "BlockMask":
        return replace(self)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> "BlockMask":
        return replace(self, shape=(self.shape[0], self.shape[1], new_q_len, new_kv_len))

    def __getitem__(self, index: object) -> NoReturn:
        remedy = "add the offset in a mask_mod, and call create_block_mask again, which is free"
        raise unsupported("block_mask", "slicing a mask that has no table", remedy)


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
    *,
    target: Any = None,
) -> BlockMask:
    """As torch's, but it builds no table: `flex_attention` finds what to skip from `mask_mod`."""
    if not callable(mask_mod):
        raise wrong("mask_mod", "a function of (b, h, q_idx, kv_idx)", describe(mask_mod))
    blocks = BLOCK_SIZE if isinstance(BLOCK_SIZE, tuple) else (BLOCK_SIZE, BLOCK_SIZE)
    return BlockMask(
        mask_mod, (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN), blocks
    )


def with_tables(given: Any, kv_len: int) -> Mod:
    """All that a `BlockMask` of torch's says, as one `mask_mod`. Its full blocks skip its own."""
    rows, columns = given.BLOCK_SIZE
    count, mask_mod = (kv_len + columns - 1) // columns, given.mask_mod
    listed = _marked(given.kv_num_blocks, given.kv_indices, count)
    full = None
    if given.full_kv_indices is not None:
        full = _marked(given.full_kv_num_blocks, given.full_kv_indices, count)
        listed = listed | full

    def block_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        batch, head = b if listed.shape[0] > 1 else 0, h if listed.shape[1] > 1 else 0
        at = batch, head, q_idx // rows, kv_idx // columns
        seen = mask_mod(b, h, q_idx, kv_idx)
        return listed[at] & (seen if full is None else full[at] | seen)

    return block_mask


def _marked(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """`bool[batch, heads, rows, columns]`. A last column takes the entries that do not count."""
    entries = torch.arange(indices.shape[-1], device=indices.device)
    places = torch.where(entries < counts[..., None], indices, columns).long().clamp(0, columns)
    marks = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    marks = marks.scatter(-1, places, True)[..., :columns]
    return marks.view(*[1] * (4 - marks.ndim), *marks.shape)
