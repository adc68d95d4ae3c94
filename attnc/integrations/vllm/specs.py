"""From a vLLM layer to its op."""

from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank

from attnc.call.op import Op
from attnc.integrations import model_spec, serving
from attnc.integrations.layers import Custom, Layer, op_for, unsupported
from attnc.integrations.vllm import context
from attnc.integrations.vllm.context import Share

_IMAGES = "input image_first: i32[tokens]", "input image_last: i32[tokens]"


class Kind(NamedTuple):
    """What is not known as a layer is made. The page may even differ between builds of a cache."""

    dtype: torch.dtype
    kv_dtype: torch.dtype | str
    # None for keys that are not cached.
    page: int | None
    causal: bool
    has_images: bool
    share: Share | None


def op_of(layer: Any, kind: Kind, target: str, config: Any) -> Op:
    impl, share = layer.impl, kind.share
    statements = ["input slopes: f32[heads]"] * (impl.slopes is not None)
    statements += _IMAGES * kind.has_images
    statements += ["batch_invariant = true"] * envs.VLLM_BATCH_INVARIANT
    heads, q, k, mask = impl.num_heads, "q", "k", _mask(layer, kind)
    if share is not None:
        if mask not in ("causal", "true") or impl.num_kv_heads > 1:
            raise unsupported(f"context parallelism for {impl.num_kv_heads} KV heads and `{mask}`")
        statements.append(context.INPUT)
        heads, q, k = heads * share.ranks, context.QUERY, share.key
        mask = share.causal if kind.causal else mask
    model = Layer(
        (heads, impl.num_kv_heads, impl.head_size, layer.head_size_v),
        *(kind.dtype, kind.kv_dtype, impl.scale, mask, _score(impl, q, k)),
        has_sinks=impl.sinks is not None,
        page=kind.page,
        statements=tuple(statements),
        adds_sink=share is None or share.rank == 0,
    )
    custom = _custom(layer, kind, config)
    return op_for("vllm_layer", target, model, custom and custom._replace(q=q, k=k))


def _custom(layer: Any, kind: Kind, config: Any) -> Custom | None:
    """A drafter's layers follow the drafter's config."""
    impl, model, drafting = layer.impl, config.model_config, config.speculative_config
    if layer.is_draft_layer and drafting is not None:
        model = drafting.draft_model_config or model
    if (text := model_spec.spec_of(model.hf_config, model.hf_text_config)) is None:
        return None
    kept = None
    if kind.page is not None:
        kept = 1 if getattr(layer, "attention_chunk_size", None) else impl.window
    shard = None
    if (ranks := config.parallel_config.tensor_parallel_size) > 1:
        # The ranks of a context are neighbours, and to a spec they are one shard.
        joined = kind.share.ranks if kind.share else 1
        heads = impl.num_heads * joined, impl.num_kv_heads, model.get_total_num_kv_heads()
        shard = serving.shard_of(
            get_tensor_model_parallel_rank() // joined, ranks // joined, *heads
        )
    index = model_spec.index_in(layer.layer_name)
    return Custom(text, index, kept=kept, is_stepwise=kind.causal, shard=shard)


def _mask(layer: Any, kind: Kind) -> str:
    window, chunk = layer.impl.window, getattr(layer, "attention_chunk_size", None)
    terms = []
    if window is not None:
        terms.append(f"window({window})" if kind.causal else f"abs(q - k) < {window}")
    if chunk is not None:
        terms.append(f"chunk({chunk})" if kind.causal else f"q // {chunk} == k // {chunk}")
    mask = " and ".join(terms) or ("causal" if kind.causal else "true")
    if not kind.has_images:
        return mask
    image = "image_first[t] <= k <= image_last[t]"
    if window is not None and layer.mm_prefix_clamp_sliding_window:
        image += f" and q - k < {window}"
    return f"{mask} or {image}"


def _score(impl: Any, q: str, k: str) -> str:
    score = f"softcap(s, {float(impl.logits_soft_cap)!r})" if impl.logits_soft_cap else "s"
    if impl.slopes is None:
        return score
    apart = f"{q} - ({k})"
    return f"{score} - slopes[h] * " + (
        f"sqrt(max({apart}, 0))" if impl.alibi_sqrt else f"abs({apart})"
    )
