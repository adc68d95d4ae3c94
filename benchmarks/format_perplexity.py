"""SmolLM2's perplexity when its keys and values make a round trip through each cache format.

The text is Python's own language reference, which comes with the interpreter.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnc
from attnc.dsl import reference
from attnc.dsl.ir import Variant
from attnc.dsl.library import prelude_formats
from attnc.dsl.reference import formats

MODEL = "HuggingFaceTB/SmolLM2-135M"


def round_trip(variant: Variant, k: Tensor, v: Tensor) -> list[Tensor]:
    """Of [1, kv_heads, tokens, dim], as the reference stores and reads it."""
    rows, pages = [x[0].transpose(0, 1) for x in (k, v)], -(-k.shape[2] // variant.page)
    dtype = getattr(torch, variant.kv_dtype.element)
    caches = [torch.zeros(pages, *variant.shape_of(x), dtype=dtype) for x in "kv"]
    reference.append(variant, rows[0], rows[1], caches[0], caches[1], torch.arange(k.shape[2]))
    if variant.formats:
        caches = list(map(formats.read_all, variant.formats.values(), caches))
    return [x.float().flatten(0, 1)[: k.shape[2]].transpose(0, 1)[None] for x in caches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()

    def attention(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Any:
        k, v = round_trip(variant, k, v)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=given["scaling"], enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("round_trip", attention)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="round_trip"
    )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = sorted(topics.values(), key=len, reverse=True)[: options.passages]
    passages = [tokenizer(x[: 8 * options.tokens], return_tensors="pt").input_ids for x in texts]
    for name in "f32", "bf16", *prelude_formats():
        try:
            variant = attnc.load("smollm2", kv_dtype=name, target="reference").variant
        except attnc.SpecError:
            continue  # it is for rows of another width
        with torch.inference_mode():
            ids = (x[:, : options.tokens] for x in passages)
            losses = torch.stack([model(x, labels=x, use_cache=False).loss for x in ids])
        print(f"{name:22}{losses.mean().exp():8.2f}", flush=True)


if __name__ == "__main__":
    main()
