"""vLLM's CPU worker, less the C++ calls that bind it to a memory node and pool its memory."""

from contextlib import nullcontext

import torch
from vllm.v1.worker.cpu_worker import CPUWorker, Worker

# An engine calls this as it shuts down, and with no accelerator it raises.
torch.accelerator.empty_host_cache = lambda: None


class PlainWorker(CPUWorker):
    __init__ = Worker.__init__

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
