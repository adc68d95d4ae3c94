"""The kernels to beat, and the cases that each can express. Each is an optional import."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import groupby
from types import ModuleType

from attnc.bench import calls
from attnc.bench.flex import flex_attention
from attnc.bench.indexer import compiled_index
from attnc.bench.paged import can_restate
from attnc.bench.problem import Problem
from attnc.bench.suite import Batch, Case, Figures
from attnc.bench.timing import Launch
from attnc.bench.training import rivals as training
from attnc.dsl.errors import InputError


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
    Rival("fa3", _FA3, _fa3_expresses, calls.flash_attention_3, prebuilt=True),
    Rival("fa3_cascade", _FA3, _cascade_expresses, calls.fa3_cascade, prebuilt=True),
    Rival("flashmla", _FLASH_MLA, _flash_mla_expresses, calls.flash_mla, prebuilt=True),
    Rival("vllm_triton", _VLLM_TRITON, _no_latent, calls.vllm_triton),
    # Off by default: it compiles for minutes a configuration.
    *(
        Rival(
            f"flashinfer_{backend}",
            "flashinfer",
            _flashinfer_expresses,
            partial(calls.flashinfer, backend),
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
