"""How each paged rival is called. A function plans for the step, and returns a layer's call."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnc.bench.paged import Paged, cascade, restate
from attnc.bench.problem import Problem
from attnc.bench.suite import Figures
from attnc.bench.timing import Launch
from attnc.call.op import merge_states

WORKSPACE_BYTES = 1 << 30


def _varlen(p: Paged, problem: Problem, figures: Figures) -> dict[str, Any]:
    """The keywords that vLLM's two kernels share."""
    return {
        "cu_seqlens_q": p.offsets(p.q_lens),
        "max_seqlen_q": max(p.q_lens),
        "max_seqlen_k": max(p.kv_lens),
        "causal": True,
        "window_size": [figures.window - 1, 0] if figures.window else [-1, -1],
        "seqused_k": p.ints(p.kv_lens),
        "block_table": p.table,
        "softmax_scale": problem.scale(),
        "softcap": float(figures.softcap),
    }


def flash_attention_3(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    return _fa3_call(module, restate(problem, figures), problem, figures)


def fa3_cascade(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    """A call on each group's prefix, one on each request's own keys, and our own merge."""
    prefixes, rest = cascade(restate(problem, figures), problem.batch)
    first = _fa3_call(module, prefixes, problem, figures, causal=False, return_softmax_lse=True)
    second = _fa3_call(module, rest, problem, figures, return_softmax_lse=True)
    return lambda: merge_states(*first(), *second())[0]


def _fa3_call(
    module: ModuleType, p: Paged, problem: Problem, figures: Figures, **options: bool
) -> Callable[[], Any]:
    shared = _varlen(p, problem, figures) | options
    scheduled = "cu_seqlens_q", "max_seqlen_q", "max_seqlen_k", "causal", "window_size"
    # Of a latent key it takes the rotary channels as K, and meets the others through `q_v`.
    split = figures.v_dim
    q, k, q_v = p.q[..., split:], p.k[..., split:], p.q[..., :split] if split else None
    sinks = problem.sinks().to(q.dtype) if figures.sink else None
    shared["scheduler_metadata"] = module.get_scheduler_metadata(
        batch_size=len(p.q_lens),
        num_heads_q=figures.q_heads,
        num_heads_kv=figures.kv_heads,
        headdim=q.shape[-1],
        headdim_v=p.v.shape[-1],
        cache_seqlens=shared["seqused_k"],
        qkv_dtype=q.dtype,
        page_size=p.page,
        has_softcap=bool(figures.softcap),
        **{name: shared[name] for name in scheduled},
    )
    attend = module.flash_attn_varlen_func
    return partial(attend, q, k, p.v, q_v=q_v, s_aux=sinks, fa_version=3, **shared)


def flash_mla(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    q, cache, scale = problem.q, problem.k_cache, problem.scale()
    if figures.topk:
        slots = problem.picked_slots().unsqueeze(1)
        call = partial(module.flash_mla_sparse_fwd, q, cache.flatten(0, 1), slots, scale)
    else:
        # The first call, which is never timed, fills in the schedule.
        schedule, _ = module.get_mla_metadata()
        q = q.unflatten(0, (len(problem.batch.q_lens), -1))
        call = partial(
            module.flash_mla_with_kvcache,
            q,
            cache,
            block_table=problem.block_table,
            cache_seqlens=problem.kv_lens,
            head_dim_v=figures.v_dim,
            tile_scheduler_metadata=schedule,
            softmax_scale=scale,
            causal=q.shape[1] > 1,
        )
    return lambda: call()[0]


def vllm_triton(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    p = restate(problem, figures)
    out = torch.empty_like(p.q)
    # vLLM's own settings: a batch too small to give 128 programs is cut into 16 segments.
    threshold, segments = 128 // figures.kv_heads, 16
    scratch = partial(
        torch.empty, 8 * threshold, figures.q_heads, segments, device=out.device, dtype=torch.float
    )
    call = partial(
        module.unified_attention,
        p.q,
        p.k,
        p.v,
        out,
        **_varlen(p, problem, figures),
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments,
        softmax_segm_output=scratch(1 << (figures.dim - 1).bit_length()),
        softmax_segm_max=scratch(),
        softmax_segm_expsum=scratch(),
        sinks=problem.sinks().to(out.dtype) if figures.sink else None,
    )

    def launch() -> Tensor:
        call()
        return out

    return launch


def flashinfer(backend: str, module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    p, scale = restate(problem, figures), problem.scale()
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=p.q.device)
    layout = (p.offsets(p.q_lens), *p.page_list())
    kv_lens, dtype = p.ints(p.kv_lens), p.q.dtype
    if split := figures.v_dim:
        wrapper = module.mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
        widths = (split, figures.dim - split)
        wrapper.plan(*layout, kv_lens, figures.q_heads, *widths, p.page, True, scale, dtype, dtype)
        return partial(wrapper.run, *p.q.split(widths, -1), *p.k[:, :, 0].split(widths, -1))
    if figures.sink:
        wrapper = module.BatchAttentionWithAttentionSinkWrapper(
            workspace,
            backend=backend,
            head_dim_qk=figures.dim,
            head_dim_vo=figures.dim,
            window_left=figures.window - 1,
        )
    else:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
    wrapper.plan(
        *layout,
        (kv_lens - 1) % p.page + 1,
        figures.q_heads,
        figures.kv_heads,
        figures.dim,
        p.page,
        causal=True,
        sm_scale=scale,
        window_left=figures.window - 1,
        logits_soft_cap=float(figures.softcap),
        q_data_type=dtype,
    )
    extra = (problem.sinks(), scale) if figures.sink else ()
    return partial(wrapper.run, p.q, (p.k, p.v), *extra)
