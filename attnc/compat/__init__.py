"""Other projects' attention calls, under their own names and conventions, on attnc's kernels."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use

if TYPE_CHECKING:
    from attnc.compat.onnxruntime import paged_attention
    from attnc.compat.tpu_inference import ragged_paged_attention, ragged_paged_attention_hd64
    from attnc.compat.vllm import flash_attn_varlen_func, merge_attn_states, reshape_and_cache_flash

__all__ = [
    "flash_attn_varlen_func",
    "merge_attn_states",
    "paged_attention",
    "ragged_paged_attention",
    "ragged_paged_attention_hd64",
    "reshape_and_cache_flash",
]

# Two of these import torch, which a user of the third need not have.
_HOMES = {
    "onnxruntime": ("paged_attention",),
    "tpu_inference": ("ragged_paged_attention", "ragged_paged_attention_hd64"),
    "vllm": ("flash_attn_varlen_func", "merge_attn_states", "reshape_and_cache_flash"),
}

if not TYPE_CHECKING:
    __getattr__ = on_first_use(__name__, _HOMES)
