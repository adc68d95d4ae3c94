"""Reads a plan of the CUDA target: the structs of templates/cuda/work/memory.j2."""

from collections import namedtuple

import torch

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from support.emulator import EmulatedCuda, EmulatedModule
from support.plans import Listing, Machine

Summary = namedtuple("Summary", "listed tall_end end tall_blocks short_teams tall_merges merges")


def summary_of(work):
    return Summary(*work.memory[: len(Summary._fields)].tolist())


def decoded(variant, work, requests):
    """The listings and their first items."""
    _, first_items, start, *_ = on_host(lower(variant).work.layout)(requests=requests)
    count, size = summary_of(work).listed, len(Listing._fields)
    listings = work.memory[start : start + size * count].view(count, size).tolist()
    return [Listing(*each) for each in listings], work.memory[first_items:][:count].tolist()


def machine_of(variant, cores, architecture="sm_80"):
    tiles = EmulatedCuda(architecture).schedule(variant).on(architecture)
    return Machine(**tiles.machine(variant, cores))


def planned(variant, cu_q_lens, kv_lens, tokens, cores, architecture="sm_80"):
    """Tile sizes are built into the source, so other targets are told this one's."""
    stock, EmulatedModule.cores = EmulatedModule.cores, cores
    try:
        kernels = EmulatedCuda(architecture).kernels(variant, torch.device("cpu"))
    finally:
        EmulatedModule.cores = stock
    lengths = (torch.tensor(each, dtype=torch.int32) for each in (cu_q_lens, kv_lens))
    # A bound that promises nothing keeps the plan from being lean.
    work = kernels.plan(*lengths, tokens=tokens, max_q_len=2**30)
    return machine_of(variant, cores, architecture), *decoded(variant, work, len(kv_lens))
