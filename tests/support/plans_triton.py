"""Triton's planner, run in the interpreter, and its plan decoded."""

import torch

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.targets.triton import runtime, source
from support.plans import Machine

# Of the summary.
_LISTINGS = 1


def planned(variant, cu_q_lens, kv_lens, tokens, machine=None):
    text, cpu = source.variant_source(variant), torch.device("cpu")
    if machine is not None:
        # A list of keys has one tiling, so every request is short.
        machine = machine._replace(short_tokens=tokens) if variant.keys else machine
        text += f"\n\ndef _machine(*_):\n    return {machine._asdict()}\n"
    kernels, work = runtime.entry_points(text, cpu), lower(variant).work
    lengths = (torch.tensor(each, dtype=torch.int32) for each in (cu_q_lens, kv_lens))
    words = kernels.plan(*lengths, tokens=tokens).memory
    at = dict(zip(work.layout.results, on_host(work.layout)(requests=len(kv_lens)), strict=True))
    count, width = int(words[_LISTINGS]), len(work.fields)
    return (
        Machine(**kernels._machine(kernels._gpu(cpu), tokens, None)),
        words[at["listings_at"] :][: count * width].view(count, width).tolist(),
        words[at["first_items_at"] :][:count].tolist(),
    )
