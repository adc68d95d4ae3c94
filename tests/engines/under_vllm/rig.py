"""Attention layers with no model around them. vLLM makes the layers, caches and metadata."""

from itertools import accumulate

import torch
import transformers
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import get_global_kv_cache_groups, get_kv_cache_configs
from vllm.v1.worker.gpu import attn_utils

HEADS, KV_HEADS, DIM, BLOCK, WIDTH, REQUESTS = 4, 2, 16, 16, 4, 4
SCALE = 0.3


def engine_config(folder, model=None, is_multimodal=False, **options):
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    config = transformers.LlamaConfig(max_position_embeddings=BLOCK * WIDTH)
    config = transformers.LlavaConfig(text_config=config) if is_multimodal else config
    config.update({"architectures": ["LlamaForCausalLM"], **(model or {})})
    config.save_pretrained(folder)
    options = {"attention_backend": "ATTNC", "dtype": "float32", "block_size": BLOCK} | options
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


class Rig:
    """`layers` lists each layer's class and its keywords."""

    def __init__(self, config, layers, layout="LBNHC"):
        self.config, dtype, cpu = config, config.model_config.dtype, torch.device("cpu")
        shape = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_size": DIM, "scale": SCALE}
        with set_current_vllm_config(config), set_default_torch_dtype(dtype):
            self.layers = [
                kind(**shape, cache_config=config.cache_config, prefix=f"layers.{i}", **keywords)
                for i, (kind, keywords) in enumerate(layers)
            ]
            current_platform.update_block_size_for_backend(config)
            config.cache_config.kv_cache_layout = layout
            config.cache_config.num_gpu_blocks_override = 1 + len(layers) * REQUESTS * WIDTH
            wanted = [attn_utils.get_kv_cache_layer_configs(config)]
            groups = get_global_kv_cache_groups(config, wanted)
            (self.caches,) = get_kv_cache_configs(config, wanted, [1 << 24], groups)
            self.groups, self.graphs, sizes = attn_utils.init_attn_backend(self.caches, config, cpu)
            context = config.compilation_config.static_forward_context
            attn_utils.init_kv_cache(context, self.caches, cpu, sizes, config)
        for layer in self.layers:
            layer.kv_cache.view(torch.uint8).fill_(0xFF)  # a NaN in every dtype
        # Groups share their memory, and block 0 is vLLM's null block.
        blocks = torch.randperm(len(self.groups) * REQUESTS * WIDTH) + 1
        self.tables = blocks.view(-1, REQUESTS, WIDTH).int()
        self.lengths = [0] * REQUESTS

    def schedule(self, q_lens, padding=0, **keywords):
        """The metadata and slots of a step that gives each request so many more tokens."""
        slots = []
        for request, q_len in enumerate(q_lens):
            positions = self.lengths[request] + torch.arange(q_len)
            slots.append(self.tables[:, request, positions // BLOCK] * BLOCK + positions % BLOCK)
            self.lengths[request] += q_len
        slots = torch.cat([*slots, torch.full((len(self.groups), padding), -1)], 1)
        edges = torch.tensor([0, *accumulate(q_lens)]).int()
        lengths = torch.tensor(self.lengths).int()
        metadata = attn_utils.build_attn_metadata(
            *(self.groups, len(q_lens), slots.shape[1], edges, edges.clone(), max(q_lens)),
            *(lengths, max(self.lengths), self.tables[:, : len(q_lens)], slots, self.caches),
            seq_lens_cpu_upper_bound=lengths.clone(),
            **keywords,
        )
        return metadata, attn_utils.build_slot_mappings_by_layer(slots, self.caches)

    @torch.inference_mode()
    def run(self, metadata, slots, q, k, v):
        """Each layer's output for the same rows, which it gets as slices of one fused tensor."""
        rows = [x.flatten(1) for x in (q, k, v)]
        rows = torch.cat(rows, 1).split([x.shape[1] for x in rows], 1)
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return [layer(*rows).view(len(q), HEADS, -1) for layer in self.layers]
