"""Other projects' attention calls, under their own names and conventions, on attnc's kernels."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use

if TYPE_CHECKING:
    from attnc.compat.block_masks import create_block_mask
    from attnc.compat.dense import flash_attn_func, scaled_dot_product_attention
    from attnc.compat.flex import flex_attention
    from attnc.compat.flex_text import flex_spec
    from attnc.compat.onnxruntime import paged_attention
    from attnc.compat.tpu_inference import ragged_paged_attention, ragged_paged_attention_hd64
    from attnc.compat.vllm import flash_attn_varlen_func, merge_attn_states, reshape_and_cache_flash

__all__ = [
    "create_block_mask",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flex_attention",
    "flex_spec",
    "merge_attn_states",
    "paged_attention",
    "ragged_paged_attention",
    "ragged_paged_attention_hd64",
    "reshape_and_cache_flash",
    "scaled_dot_product_attention",
]

# Most of these import torch, which a user of tpu-inference need not have.
_HOMES = {
    "block_masks": ("create_block_mask",),
    "dense": ("flash_attn_func", "scaled_dot_product_attention"),
    "flex": ("flex_attention",),
    "flex_text": ("flex_spec",),
    "onnxruntime": ("paged_attention",),
    "tpu_inference": ("ragged_paged_attention", "ragged_paged_attention_hd64"),
    "vllm": ("flash_attn_varlen_func", "merge_attn_states", "reshape_and_cache_flash"),
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)
