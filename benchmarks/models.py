"""Times whole models of transformers with attnc beside `sdpa`. See README.md in this folder."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from torch import Tensor

from attnc.integrations.transformers import register

# Given a model and a scale for lengths, a job returns its work. Called with True, that also gives a
# result to compare.
Work = Callable[[bool], Any]
VOCABULARY, NEW_TOKENS = 32000, 64
# Of the largest value. It is far above bf16's rounding, and there to catch a wrong mask.
MOST_DIFFERENCE = 0.1


def tokens(model: Any, rows: int, length: int) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(3, VOCABULARY, (rows, length), generator=seeded).to(model.device)


def prefill(model: Any, unit: int) -> Work:
    ids = tokens(model, 2, 8 * unit)
    return torch.no_grad()(lambda compare: model(ids, use_cache=False, logits_to_keep=8).logits)


def generate(model: Any, unit: int, rows: int = 1, is_static: bool = False) -> Work:
    ids = tokens(model, rows, unit)
    padding = torch.arange(rows, device=ids.device)[:, None] * (unit // 16)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    options["attention_mask"] = (torch.arange(unit, device=ids.device) >= padding).long()
    if is_static:
        compiling = transformers.CompileConfig(fullgraph=True)
        options |= {"cache_implementation": "static", "compile_config": compiling}

    def work(compare: bool) -> Any:
        if not compare:
            return model.generate(ids, **options)
        # Both must be fed the same tokens, which rounding could otherwise decide.
        forced = [lambda ids, scores: scores.index_fill(1, ids.new_tensor([5]), torch.inf)]
        kept = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, logits_processor=forced, **options, **kept).logits)

    return work


def train(model: Any, unit: int, is_packed: bool = False) -> Work:
    ids = tokens(model, 1, 8 * unit)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    if is_packed:
        eighths = 19, 3, 11, 1, 7, 15, 2, 6
        places = torch.cat([torch.arange(n * unit // 8) for n in eighths])
        inputs["position_ids"] = places[None].to(ids.device)

    def work(compare: bool) -> Any:
        model.zero_grad()
        model.train()(**inputs).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return work


# Each one's work, and whether its model has a window.
JOBS: dict[str, tuple[Callable[[Any, int], Work], bool]] = {
    "prefill": (prefill, False),
    "prefill_window": (prefill, True),
    "generate": (generate, False),
    "generate_padded": (partial(generate, rows=8), False),
    "generate_static": (partial(generate, rows=8, is_static=True), False),
    "train": (train, False),
    "train_window": (train, True),
    "train_packed": (partial(train, is_packed=True), False),
}


def prepared(job: str, name: str, layers: int, options: argparse.Namespace) -> tuple[Work, Tensor]:
    make, has_window = JOBS[job]
    heads = options.width // 64
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": max(heads // 4, 1)}
    sizes |= {"num_hidden_layers": layers, "vocab_size": VOCABULARY, "pad_token_id": 0}
    sizes |= {"max_position_embeddings": 8 * options.unit + NEW_TOKENS, "eos_token_id": None}
    sizes |= {"sliding_window": options.unit} if has_window else {}
    config = transformers.AutoConfig.for_model("mistral" if has_window else "llama", **sizes)
    torch.manual_seed(0)
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=name, dtype=torch.bfloat16
        )
    work = make(model.eval(), options.unit)
    return work, work(True).float()


def milliseconds(work: Work, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work(False)
    wait()
    return 1e3 * (time.perf_counter() - start)


def run(job: str, options: argparse.Namespace, all_built: Any) -> None:
    """Jobs build their kernels side by side, and then take the device in turn."""
    register()
    transformers.logging.set_verbosity_error()
    names, made = options.only or ["sdpa", "attnc"], {}
    try:
        if job == "generate_static":
            made = {name: prepared(job, name, options.layers, options) for name in names}
        elif "attnc" in names:
            prepared(job, "attnc", 1, options)
            torch.cuda.empty_cache()
    finally:
        all_built.wait()
    with FileLock(Path(tempfile.gettempdir()) / "attnc-models.lock"):
        made = made or {name: prepared(job, name, options.layers, options) for name in names}
        rounds = [
            [milliseconds(work, options.device) for work, _ in made.values()]
            for _ in range(options.repeats)
        ]
        times = dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        results = [result for _, result in made.values()]
        del made
        torch.cuda.empty_cache()
    line, difference = "".join(f"  {name} {ms:8.1f} ms" for name, ms in times.items()), 0.0
    if len(results) == 2:
        difference = float((results[0] - results[1]).abs().max() / results[0].abs().max())
        line += f"  speed-up {times['sdpa'] / times['attnc']:.2f}  difference {difference:.3f}"
    print(f"{job:16}{line}", flush=True)
    if not (difference < MOST_DIFFERENCE and results[-1].isfinite().all()):
        sys.exit(f"{job}: the results differ, or are not finite")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=JOBS, help="by default, all")
    parser.add_argument("--only", nargs=1, choices=["sdpa", "attnc"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=2048, help="with a head for each 64")
    parser.add_argument("--unit", type=int, default=1024, help="a prompt's tokens, and a window's")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    # To ask for a device would start its driver, which forked children could then not use.
    if options.device.startswith("cuda") and not torch.backends.cuda.is_built():
        parser.error("this needs a GPU; `--device cpu` only checks the results")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    jobs, fork = options.job or list(JOBS), multiprocessing.get_context("fork")
    all_built = fork.Barrier(len(jobs))
    processes = [fork.Process(target=run, args=(job, options, all_built)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return any(process.exitcode for process in processes)


if __name__ == "__main__":
    sys.exit(main())
