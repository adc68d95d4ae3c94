"""vLLM's CPU worker, less the C++ calls that bind it to a memory node and pool its memory."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
from triton.runtime.jit import JITFunction
from vllm.v1.worker.cpu_worker import CPUWorker, Worker

# An engine calls this as it shuts down, and with no accelerator it raises.
torch.accelerator.empty_host_cache = lambda: None


def _with_bool_mask(load):
    """In the interpreter, `~` makes an int of a loaded bool, which is then refused as a mask."""

    def masked_load(builder, pointers, mask, *others):
        return load(builder, pointers, replace(mask, data=mask.data.astype(bool)), *others)

    return masked_load


InterpreterBuilder.create_masked_load = _with_bool_mask(InterpreterBuilder.create_masked_load)
# vLLM asks some kernels for this, which only compiled ones have.
InterpretedFunction.constexprs = property(lambda kernel: JITFunction(kernel.fn).constexprs)


class PlainWorker(CPUWorker):
    __init__ = Worker.__init__

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
