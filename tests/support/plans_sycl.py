"""The plan that SYCL's planner kernel makes, on the CPU device."""

import ctypes

import torch

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower
from attnc.targets.sycl import abi, runtime, source, toolchain
from attnc.targets.sycl.schedule import Body
from support.plans import Machine

# `plan` takes its Machine from the device. This one is told it, or else tells it.
ENTRY = """
extern "C" const char* plan_on(void* queue, const attnc_batch* batch, Machine* told, void* plan) {
    return guarded(queue, [&](const Queue& on) {
        Step step = Sizes(*batch, on).step(plan, true);
        if (!told->short_workers) *told = step.machine;
        step.machine = *told;
        on.launch(1, Plan{step, {}});
    });
}
"""
LISTINGS_WORD = 5  # of the summary


def planned(variant, cu_q_lens, kv_lens, tokens, machine=None, body=Body.PORTABLE):
    sources = source.variant_sources(variant)
    sources[f"{variant.name}.cpp"] += ENTRY
    module = runtime.load(toolchain.find(), sources, body.flags, torch.device("cpu"), whole=False)
    work = lower(variant).work
    _, first_items_at, listings_at, _, words = on_host(work.layout)(requests=len(kv_lens))
    lengths = [torch.as_tensor(each, dtype=torch.int32) for each in (cu_q_lens, kv_lens)]
    batch = abi.interface(variant).batch(len(kv_lens), tokens, *(x.data_ptr() for x in lengths))
    told = (ctypes.c_int * len(Machine._fields))(*machine or ())
    plan = (ctypes.c_int * words)()
    module.call("plan_on", ctypes.byref(batch), told, plan)
    count, size = plan[LISTINGS_WORD], len(work.fields)
    listings = [plan[listings_at + n * size :][:size] for n in range(count)]
    return Machine(*told), listings, plan[first_items_at : first_items_at + count]
