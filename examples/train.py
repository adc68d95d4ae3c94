"""Train a small model on packed documents, then generate from it on a paged cache.

    python examples/train.py --steps 200

One block serves both. Each document counts upwards by a stride of its own, which the model can
learn only by attending to earlier tokens of the same document.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import attnc

SPEC = """
attention counter {
  heads = 4; kv_heads = 2; head_dim = 16; dtype = f32; page = 8
  input doc: i32[requests, _]
  input sinks: f32[heads]
  mask = causal and doc[r, q] == doc[r, k]
  sink = sinks[h]
}
"""
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 16
WIDTH, LAYERS, VOCABULARY, BATCH, LENGTH = HEADS * HEAD_DIM, 2, 16, 4, 48

# Takes a layer's number, its q, k and v as [batch, heads, length, dim], and its sinks.
Attend = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        heads = self.qkv(F.rms_norm(x, (WIDTH,))).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)
        out = attend(*heads.split([HEADS, KV_HEADS, KV_HEADS], 1), self.sinks)
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The log-probabilities of each next token."""
        x = self.words(tokens) + self.places(positions)
        for number, layer in enumerate(self.layers):
            x = layer(x, partial(attend, number))
        return F.log_softmax(self.head(F.rms_norm(x, (WIDTH,))), -1)


def dense(op: attnc.Op, doc: Tensor) -> Attend:
    return lambda _, q, k, v, sinks: op.dense(q, k, v, doc=doc, sinks=sinks)


def packed_documents(random: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's document, its position there, itself and its successor: [batch, length]."""
    starts = torch.rand(BATCH, LENGTH, generator=random) < 1 / 12
    doc, index = starts.cumsum(1), torch.arange(LENGTH)
    positions = index - (index * starts).cummax(1).values
    first, stride = (
        torch.randint(least, most, (BATCH, LENGTH + 1), generator=random).gather(1, doc)
        for least, most in ((0, VOCABULARY), (1, 4))
    )
    tokens = first + stride * positions
    return doc.int(), positions, tokens % VOCABULARY, (tokens + stride) % VOCABULARY


def train(model: Model, attention: Callable[[Tensor], Attend], steps: int) -> Iterator[float]:
    """Yields each step's loss. `attention` takes the documents' ids."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    random, device = torch.Generator().manual_seed(0), model.head.weight.device
    for _ in range(steps):
        doc, positions, tokens, successors = (x.to(device) for x in packed_documents(random))
        loss = F.nll_loss(model(tokens, positions, attention(doc)).mT, successors)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


@torch.no_grad()
def generate(model: Model, op: attnc.Op, prompts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Continues each prompt greedily. Also gives the log-probabilities that it chose from."""
    requests, page, device = len(prompts), op.variant.page, prompts.device
    pages = requests * -(-LENGTH // page)
    cache = torch.empty(LAYERS, 2, pages, *op.variant.cache_shape, device=device)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1)
    doc = table.new_zeros(requests, LENGTH)  # a request is one document

    def paged(positions: Tensor, layer: int, *heads: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in heads[:3])
        slots = table[:, positions // page] * page + positions % page
        k_cache, v_cache = cache[layer]
        op.append(k, v, k_cache, v_cache, slots.flatten())
        cu_q_lens = torch.arange(requests + 1, dtype=torch.int32, device=device) * len(positions)
        kv_lens = (positions[-1:] + 1).int().expand(requests)
        out: Tensor = op(q, k_cache, v_cache, cu_q_lens, kv_lens, table, doc=doc, sinks=heads[3])
        return torch.unflatten(out, 0, (requests, -1)).transpose(1, 2)

    tokens, cached, chances = prompts, 0, []
    for _ in range(steps):
        positions = torch.arange(cached, tokens.shape[1], device=device)
        chances.append(model(tokens[:, cached:], positions, partial(paged, positions))[:, -1])
        tokens, cached = torch.cat([tokens, chances[-1].argmax(1, True)], 1), tokens.shape[1]
    return tokens, torch.stack(chances, 1)


def main(
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = 200,
    target: str = "auto",
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
) -> None:
    """Teach a model of two layers to count by ones, twos and threes."""
    torch.manual_seed(0)
    model, op = Model().to(device), attnc.compile(SPEC, target=target)
    for step, loss in enumerate(train(model, partial(dense, op), steps), 1):
        if step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}")
    prompts = torch.tensor([[0, 1, 2, 3], [5, 7, 9, 11], [1, 4, 7, 10]], device=device)
    for tokens in generate(model, op, prompts, 8)[0].tolist():
        print(*tokens)


if __name__ == "__main__":
    typer.run(main)
