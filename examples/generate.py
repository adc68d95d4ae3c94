"""Generate text with SmolLM2, through attnc's `append` and attention kernels.

    python examples/generate.py "Name three rivers." "What is a compiler?" --target triton

transformers supplies the weights and everything but attention. The prompts are packed end to end
into one ragged batch, and their keys and values live in a paged cache whose pages are handed out
in shuffled order. A step is planned once, and all the layers share the plan.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import torch
import typer
from rich.progress import track
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import attnc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Hi!",
    "What is the capital of France?",
    "I have flour, two eggs and some milk. What can I make for breakfast?",
)
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Step:
    """What every layer needs to know about one forward pass."""

    op: attnc.Op
    cache: Tensor  # [layers, K and V, pages, page, kv_heads, head_dim]
    slots: Tensor
    cu_q_lens: Tensor
    kv_lens: Tensor
    block_table: Tensor
    plan: attnc.Plan


def paged_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, step: Step, **unused: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with tensors of [1, heads, tokens, head_dim]."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    k_cache, v_cache = step.cache[layer.layer_idx]
    step.op.append(k, v, k_cache, v_cache, step.slots)
    lengths = step.cu_q_lens, step.kv_lens
    out = step.op(q, k_cache, v_cache, *lengths, step.block_table, plan=step.plan)
    return out.unsqueeze(0), None


AttentionInterface.register("attnc_paged", paged_attention)


class PagedCache:
    def __init__(self, op: attnc.Op, model: Any, longest: Sequence[int]) -> None:
        """Room for requests that grow to these lengths."""
        variant = op.variant
        self.op = op
        counts = [-(-length // variant.page) for length in longest]
        free = random.Random(0).sample(range(sum(counts)), sum(counts))
        self.pages = [[free.pop() for _ in range(count)] for count in counts]
        self.lengths = [0] * len(longest)
        layer = (2, sum(counts), variant.page, variant.kv_heads, variant.head_dim)
        # Slots that are not yet written have no effect, whatever they hold.
        self.data = torch.full(
            (model.config.num_hidden_layers, *layer),
            torch.nan,
            dtype=model.dtype,
            device=model.device,
        )

    def extend(self, q_lens: Sequence[int]) -> tuple[Step, Tensor]:
        """Give each request that many more tokens. Returns the step, and the tokens' positions."""
        page, positions, slots = self.op.variant.page, [], []
        for request, q_len in enumerate(q_lens):
            for position in range(self.lengths[request], self.lengths[request] + q_len):
                positions.append(position)
                slots.append(self.pages[request][position // page] * page + position % page)
            self.lengths[request] += q_len
        width = max(map(len, self.pages))
        table = self._ints([pages + [-1] * (width - len(pages)) for pages in self.pages])
        cu_q_lens, kv_lens = self._ints([0, *accumulate(q_lens)]), self._ints(self.lengths)
        plan = self.op.plan(cu_q_lens, kv_lens, tokens=len(slots), max_q_len=max(q_lens))
        step = Step(self.op, self.data, self._ints(slots), cu_q_lens, kv_lens, table, plan)
        return step, self._ints(positions)

    def _ints(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.data.device)


@torch.inference_mode()
def greedy(
    model: Any, op: attnc.Op, prompts: Sequence[Sequence[int]], steps: int
) -> Iterator[dict[int, int]]:
    """Yields each step's new tokens, by request. One that has ended stays on with no rows."""
    cache = PagedCache(op, model, [len(prompt) + steps for prompt in prompts])
    pending = dict(enumerate(prompts))
    for _ in range(steps):
        step, positions = cache.extend([len(pending.get(r, ())) for r in range(len(prompts))])
        packed = [token for tokens in pending.values() for token in tokens]
        logits = model(
            torch.tensor([packed], device=model.device),
            position_ids=positions.unsqueeze(0),
            logits_to_keep=step.cu_q_lens[1:][list(pending)].long() - 1,
            use_cache=False,
            step=step,
        ).logits[0]
        chosen = dict(zip(pending, logits.argmax(-1).tolist(), strict=True))
        yield chosen
        pending = {r: [token] for r, token in chosen.items() if token != model.config.eos_token_id}
        if not pending:
            return


def load_model(attention: str, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, attn_implementation=attention
    )
    return model.to(device)


def encode(tokenizer: Any, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def generate(
    prompts: Sequence[Sequence[int]], steps: int, target: str, device: str, dtype: str = "f32"
) -> list[list[int]]:
    """The greedy continuation of each prompt."""
    op = attnc.load("smollm2", target=target, dtype=dtype)
    model = load_model("attnc_paged", DTYPES[dtype], device)
    replies: list[list[int]] = [[] for _ in prompts]
    for chosen in track(greedy(model, op, prompts, steps), "Generating", steps, transient=True):
        for request, token in chosen.items():
            replies[request].append(token)
    return replies


def main(
    prompts: Annotated[list[str] | None, typer.Argument(show_default=False)] = None,
    target: Annotated[str, typer.Option(help="On the CPU, triton is interpreted.")] = "triton",
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    dtype: Annotated[str, typer.Option(help="f32 or bf16.")] = "f32",
    steps: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 16,
) -> None:
    """Answer each prompt with SmolLM2-135M-Instruct, all in one batch."""
    if dtype not in DTYPES:
        raise typer.BadParameter(f"choose from {', '.join(DTYPES)}", param_hint="--dtype")
    texts, tokenizer = prompts or PROMPTS, AutoTokenizer.from_pretrained(MODEL)
    replies = generate([encode(tokenizer, text) for text in texts], steps, target, device, dtype)
    for text, reply in zip(texts, replies, strict=True):
        print(f"> {text}\n{tokenizer.decode(reply, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    typer.run(main)
