"""SGLang's pools, batches and choice of backend, with no scheduler or model runner around them."""

from contextlib import contextmanager
from types import SimpleNamespace

import plain.sitecustomize  # noqa: F401
import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

KV_HEADS, DIM, REQUESTS, WIDTH = 2, 16, 4, 48


def shuffled_slots(page):
    """Each of the slots after page 0, which is SGLang's padding."""
    pages = torch.randperm(REQUESTS * WIDTH // page) + 1
    return (pages[:, None] * page + torch.arange(page)).flatten()


class Bench:
    def __init__(self, model, layers, page=1, windowed=(), config=None, name="attnc", **settings):
        """`windowed` lists the layers that have a pool of their own."""
        load_plugins()
        size, dtype = REQUESTS * WIDTH, settings.pop("kv_dtype", torch.float32)
        sizes = {"page_size": page, "dtype": dtype, "head_num": KV_HEADS, "head_dim": DIM}
        sizes |= {"device": "cpu", "enable_memory_saver": False}
        if windowed:
            others = [index for index in range(layers) if index not in windowed]
            lists = {"swa_attention_layer_ids": windowed, "full_attention_layer_ids": others}
            pool = SWAKVPool(size, size, **sizes, **lists)
            pool.register_mapping(torch.cat([torch.zeros(page).long(), shuffled_slots(page)]))
        else:
            pool = MHATokenToKVPool(size, layer_num=layers, **sizes)
        for index in range(layers):
            for cache in pool.get_kv_buffer(index):
                cache.view(torch.uint8).fill_(0xFF)  # a NaN in every dtype
        requests = ReqToTokenPool(REQUESTS, WIDTH, "cpu", enable_memory_saver=False)
        self.slots, self.lengths = requests.req_to_token, [0] * REQUESTS
        self.slots[-REQUESTS:] = shuffled_slots(page).view(REQUESTS, WIDTH)
        pools = {"token_to_kv_pool": pool, "page_size": page, "token_to_kv_pool_allocator": None}
        self.ids = RunnerIds(req_to_token=self.slots, device="cpu", **pools)
        runner = {
            **{"model": model, "dtype": torch.float32, "device": "cpu", "runner_ids": self.ids},
            **{"req_to_token_pool": requests, "use_mla_backend": False, **pools},
            **{"spec_algorithm": SpeculativeAlgorithm.NONE, "attention_chunk_size": 12},
            "model_config": SimpleNamespace(hf_config=config, hf_text_config=config),
        }
        self.backend = ATTENTION_BACKENDS[name](SimpleNamespace(**runner | settings))

    def schedule(self, q_lens):
        """A batch that gives each request so many more tokens. They lie in the pool backwards."""
        rows, before = len(self.slots) - 1 - torch.arange(len(q_lens)), self.lengths[: len(q_lens)]
        places = [n + torch.arange(q_len) for n, q_len in zip(before, q_lens, strict=True)]
        lengths = torch.tensor(before) + torch.tensor(q_lens)
        self.lengths[: len(q_lens)] = lengths.tolist()
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE if set(q_lens) == {1} else ForwardMode.EXTEND,
            batch_size=len(q_lens),
            input_ids=torch.zeros(sum(q_lens)).long(),
            req_pool_indices=rows,
            seq_lens=lengths,
            seq_lens_cpu=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=torch.cat([self.slots[x] for x in zip(rows, places, strict=True)]).long(),
            positions=torch.cat(places),
        )
        self.ids.bind_own_plan(batch)
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = torch.tensor(q_lens), q_lens
        batch.extend_prefix_lens = torch.tensor(before)
        return batch

    @contextmanager
    def step(self, q_lens):
        self.backend.init_forward_metadata(batch := self.schedule(q_lens))
        with torch.no_grad(), forward_context(ForwardContext(attn_backend=self.backend)):
            yield batch
