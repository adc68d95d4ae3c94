"""A vLLM platform that needs nothing but PyTorch, so that the CUDA wheel runs with no GPU.

vLLM's CPU platform needs its C++ kernels and triton-cpu, and ignores the backend that was asked
for. This one chooses a backend as CUDA's does. Its model runner is the GPU's, whose own Triton
kernels run in Triton's interpreter.
"""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum


class PlainPlatform(CpuPlatform):
    # On a platform of this kind, every layer but attention takes its PyTorch form.
    _enum = PlatformEnum.OOT

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        reasons = selected_backend.get_class().validate_configuration(**asked)
        if reasons:
            raise ValueError(f"{selected_backend.name} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode, CUDAGraphMode  # which imports the platform

        vllm_config.parallel_config.worker_cls = "plain_worker.PlainWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.cache_config.kv_cache_memory_bytes = 1 << 29
        vllm_config.kernel_config.enable_jit_warmup = False
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """CUDA's default stays, where the CPU platform would take 128."""

    @classmethod
    def import_kernels(cls):
        pass
