"""Stand-ins for the rivals' modules: their calling conventions, over plain PyTorch."""

from types import SimpleNamespace

import torch


def attend(*arguments):
    return attend_with_lse(*arguments)[0]


def attend_with_lse(
    q, k, v, cu_q_lens, kv_lens, table, scale, left=-1, cap=0.0, sinks=None, causal=True
):
    """Causal attention over pages, with `left` keys before the query's own, or all if -1."""
    outs, lses = [], []
    for r, kv_len in enumerate(kv_lens.tolist()):
        rows = q[cu_q_lens[r] : cu_q_lens[r + 1]].float()
        keys, values = (
            cache[table[r].long()]
            .flatten(0, 1)[:kv_len]
            .repeat_interleave(q.shape[1] // cache.shape[2], 1)
            .float()
            for cache in (k, v)
        )
        s = torch.einsum("qhd,khd->hqk", rows, keys) * scale
        s = cap * torch.tanh(s / cap) if cap else s
        back = torch.arange(kv_len - len(rows), kv_len)[:, None] - torch.arange(kv_len)
        s = s.masked_fill(((back < 0) & causal) | ((back > left) & (left >= 0)), -torch.inf)
        if sinks is not None:
            s = torch.cat([s, sinks.float()[:, None, None].expand(-1, len(rows), 1)], -1)
        outs.append(torch.einsum("hqk,khd->qhd", s.softmax(-1)[..., :kv_len], values))
        lses.append(s.logsumexp(-1))
    return torch.cat(outs).to(q.dtype), torch.cat(lses, 1)


def flash_attn_varlen_func(q, k, v, *, q_v, cu_seqlens_q, seqused_k, block_table, **o):
    assert o["max_seqlen_q"] == cu_seqlens_q.diff().max() and o["max_seqlen_k"] == seqused_k.max()
    assert o["scheduler_metadata"]["headdim"] == q.shape[-1] and o["fa_version"] == 3
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    options = o["softmax_scale"], o["window_size"][0], o["softcap"], o["s_aux"], o["causal"]
    result = attend_with_lse(q, k, v, cu_seqlens_q, seqused_k, block_table, *options)
    return result if o.get("return_softmax_lse") else result[0]


def unified_attention(q, k, v, out, *, cu_seqlens_q, seqused_k, block_table, **o):
    assert o["softmax_segm_output"].shape[:3] == o["softmax_segm_max"].shape
    options = o["softmax_scale"], o["window_size"][0], o["softcap"], o["sinks"]
    out.copy_(attend(q, k, v, cu_seqlens_q, seqused_k, block_table, *options))


def flash_mla_with_kvcache(q, k, *, block_table, cache_seqlens, head_dim_v, softmax_scale, **o):
    requests, rows = q.shape[:2]
    assert o["causal"] or rows == 1
    lengths = torch.arange(requests + 1) * rows, cache_seqlens
    out = attend(q.flatten(0, 1), k, k[..., :head_dim_v], *lengths, block_table, softmax_scale)
    return out.unflatten(0, (requests, rows)), None


def flash_mla_sparse_fwd(q, kv, indices, scale):
    keys = kv[indices[:, 0], 0].float()
    s = (q.float() @ keys.mT * scale).masked_fill(indices < 0, -torch.inf)
    return (s.softmax(-1) @ keys[..., :512]).to(q.dtype), None, None


class Wrapper:
    def __init__(self, workspace, backend, **options):
        assert backend in ("fa2", "fa3")

    def plan(self, cu_q_lens, cu_pages, pages, last_lengths, heads, kv_heads, dim, page, **o):
        self.table = pages.split(cu_pages.diff().tolist())
        self.lengths = cu_q_lens, (cu_pages.diff() - 1) * page + last_lengths
        self.options = o["sm_scale"], o["window_left"], o["logits_soft_cap"]

    def run(self, q, caches, sinks=None, scale=None):
        return attend(q, *caches, *self.lengths, self.table, *self.options, sinks)


class LatentWrapper(Wrapper):
    def plan(
        self, cu_q_lens, cu_pages, pages, kv_lens, heads, dim, rotary, page, causal, scale, *_
    ):
        self.arguments = cu_q_lens, kv_lens, pages.split(cu_pages.diff().tolist()), scale

    def run(self, q, q_rotary, latent, k_rotary):
        k = torch.cat([latent, k_rotary], -1).unsqueeze(2)
        return attend(torch.cat([q, q_rotary], -1), k, latent.unsqueeze(2), *self.arguments)


MODULES = {
    "vllm.vllm_flash_attn.flash_attn_interface": SimpleNamespace(
        get_scheduler_metadata=dict, flash_attn_varlen_func=flash_attn_varlen_func
    ),
    "vllm.v1.attention.ops.triton_unified_attention": SimpleNamespace(
        unified_attention=unified_attention
    ),
    "vllm.third_party.flashmla.flash_mla_interface": SimpleNamespace(
        get_mla_metadata=lambda: (None, None),
        flash_mla_with_kvcache=flash_mla_with_kvcache,
        flash_mla_sparse_fwd=flash_mla_sparse_fwd,
    ),
    "flashinfer": SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=Wrapper,
        BatchAttentionWithAttentionSinkWrapper=Wrapper,
        mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=LatentWrapper),
    ),
}
