"""Save one layer's real Q, K and V from SmolLM2, to test on a machine that has no network.

    python examples/capture_layer.py layer.pt
    ATTNC_LAYER_FILE=layer.pt pytest tests/examples/test_real_layer.py

Real activations have outlying channels and a heavy first key, which random data lack.
"""

import difflib
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from transformers import AttentionInterface, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from generate import MODEL, encode, load_model

# English prose that every Python has, cut to several lengths.
PROSE = " ".join(str(difflib.SequenceMatcher.__doc__).split())
TEXTS = (PROSE[:1500], "What is the capital of France?", PROSE[1500:1950])


def recording_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, seen: list[Any], **options: Any
) -> Any:
    seen.append({name: x[0].transpose(0, 1) for name, x in {"q": q, "k": k, "v": v}.items()})
    return sdpa_attention_forward(layer, q, k, v, *rest, **options)


AttentionInterface.register("recording", recording_attention)


@torch.no_grad()
def capture(layer: int = 12) -> list[dict[str, Tensor]]:
    """For each text, `q`, `k` and `v` after the rotary embedding: f32[tokens, heads, head_dim]."""
    model, tokenizer = load_model("recording"), AutoTokenizer.from_pretrained(MODEL)
    requests = []
    for text in TEXTS:
        seen: list[dict[str, Tensor]] = []
        model(torch.tensor([encode(tokenizer, text)]), use_cache=False, logits_to_keep=1, seen=seen)
        requests.append({name: x.contiguous() for name, x in seen[layer].items()})
    return requests


def main(file: Path, layer: Annotated[int, typer.Option(min=0, max=29)] = 12) -> None:
    """Write one layer's Q, K and V to FILE."""
    torch.save(capture(layer), file)


if __name__ == "__main__":
    typer.run(main)
