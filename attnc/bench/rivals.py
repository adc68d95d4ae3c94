"""The hand-written kernels to beat. Each is an optional import, made only when it is asked for."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attnc.bench.flex import flex_attention
from attnc.bench.indexer import compiled_index
from attnc.bench.paged import Paged, can_restate, cascade, restate
from attnc.bench.problem import Problem
from attnc.bench.suite import Batch, Case, Figures
from attnc.bench.timing import Launch
from attnc.bench.training import rivals as training
from attnc.call.op import merge_states
from attnc.dsl.errors import InputError

WORKSPACE_BYTES = 1 << 30


def _nothing(figures: Figures, batch: Batch) -> bool:
    return False


@dataclass(frozen=True)
class Rival:
    name: str
    module: str
    expresses: Callable[[Figures, Batch], bool] = _nothing
    # Does the per-step planning, which is not timed, and returns the per-layer call.
    prepare: Callable[[ModuleType, Problem, Figures], Launch] | None = None
    paged: bool = True
    default: bool = True
    prebuilt: bool = False
    trainer: training.Trainer | None = None  # if it has a backward pass

    def load(self) -> ModuleType:
        # A benchmark must not fetch binaries or report usage.
        os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        return import_module(self.module)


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


def _flash_attention_3(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
    return _fa3_call(module, restate(problem, figures), problem, figures)


def _fa3_cascade(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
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


def _flash_mla(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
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


def _vllm_triton(module: ModuleType, problem: Problem, figures: Figures) -> Launch:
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


def _flashinfer(backend: str, module: ModuleType, problem: Problem, figures: Figures) -> Launch:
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


def _fa3_expresses(figures: Figures, batch: Batch) -> bool:
    """Its sinks are bf16, for at most 64 heads."""
    return can_restate(figures) and not (figures.sink and (figures.f16 or figures.q_heads > 64))


def _cascade_expresses(figures: Figures, batch: Batch) -> bool:
    """Every request has one prefix, and those of a group are neighbours."""
    groups = [prefix for prefix, _ in groupby(batch.prefixes)]
    is_flat = {len(prefix) for prefix in groups} == {1} and len(groups) == len(set(groups))
    plain = Figures(figures.q_heads, figures.kv_heads, figures.dim, figures.page, f16=figures.f16)
    return is_flat and figures == plain


def _no_latent(figures: Figures, batch: Batch) -> bool:
    return can_restate(figures) and not figures.v_dim


def _flashinfer_expresses(figures: Figures, batch: Batch) -> bool:
    if figures.v_dim and (figures.window or figures.softcap or figures.sink):
        return False
    return can_restate(figures) and not (figures.sink and figures.softcap)


def _flash_mla_expresses(figures: Figures, batch: Batch) -> bool:
    if (figures.dim, figures.v_dim, figures.kv_heads) != (576, 512, 1) or not can_restate(figures):
        return False
    if figures.window or figures.chunk or figures.softcap or figures.sink:
        return False
    return not figures.f16 if figures.topk else figures.page == 64 and _uniform(batch)


def _flex_expresses(figures: Figures, batch: Batch) -> bool:
    beyond = figures.v_dim or figures.sink or figures.topk or figures.fp8 or figures.index
    return not beyond and _uniform(batch)


def _index_expresses(figures: Figures, batch: Batch) -> bool:
    alike = _uniform(batch) and len(set(batch.kv_lens)) == 1
    return alike and 0 < figures.index <= batch.kv_lens[0] - batch.q_lens[0] + 1


def _uniform(batch: Batch) -> bool:
    return len(set(batch.q_lens)) == 1


_FA3 = "vllm.vllm_flash_attn.flash_attn_interface"
_FLASH_MLA = "vllm.third_party.flashmla.flash_mla_interface"
_VLLM_TRITON = "vllm.v1.attention.ops.triton_unified_attention"
_FLEX = "torch.nn.attention.flex_attention"

RIVALS = (
    Rival("fa3", _FA3, _fa3_expresses, _flash_attention_3, prebuilt=True),
    Rival("fa3_cascade", _FA3, _cascade_expresses, _fa3_cascade, prebuilt=True),
    Rival("flashmla", _FLASH_MLA, _flash_mla_expresses, _flash_mla, prebuilt=True),
    Rival("vllm_triton", _VLLM_TRITON, _no_latent, _vllm_triton),
    # Off by default: it compiles for minutes a configuration.
    *(
        Rival(
            f"flashinfer_{backend}",
            "flashinfer",
            _flashinfer_expresses,
            partial(_flashinfer, backend),
            default=False,
        )
        for backend in ("fa2", "fa3")
    ),
    Rival("cudnn", "torch.nn.attention", prebuilt=True, trainer=training.CUDNN),
    # vLLM's build has no backward pass.
    Rival(
        "fa3_training", "flash_attn_interface", prebuilt=True, trainer=training.FLASH_ATTENTION_3
    ),
    Rival("flex", _FLEX, _flex_expresses, flex_attention, paged=False, trainer=training.FLEX),
    Rival("torch_index", "torch", _index_expresses, compiled_index, paged=False),
)


def find_rivals(names: Iterable[str] = ()) -> tuple[Rival, ...]:
    """The rivals of those names (`flashinfer` is both its back ends); with none, the usual ones."""
    families = {"default": [rival for rival in RIVALS if rival.default], "all": list(RIVALS)}
    families |= {rival.name: [rival] for rival in RIVALS}
    families["flashinfer"] = [rival for rival in RIVALS if rival.module == "flashinfer"]
    chosen = []
    for name in list(names) or ["default"]:
        if name not in families:
            raise InputError(f"there is no rival `{name}`. Choose from: {', '.join(families)}")
        chosen += families[name]
    return tuple(rival for rival in RIVALS if rival in chosen)


def contenders(case: Case, rivals: Iterable[Rival]) -> tuple[Rival, ...]:
    """Those of `rivals` that can be the case's rival.

    One that reads an unpaged copy has the easier job, so it stands in only where no paged kernel
    can express the case, whether or not that kernel is installed.
    """
    figures, batch = case.figures, case.batch
    if mods := case.mods:
        return tuple(r for r in rivals if r.trainer and r.trainer.expresses(mods))
    if figures is None:
        return ()
    has_paged = any(rival.paged and rival.expresses(figures, batch) for rival in RIVALS)
    return tuple(r for r in rivals if (r.paged or not has_paged) and r.expresses(figures, batch))
