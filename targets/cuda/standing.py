"""Where this target is the faster choice. See docs/performance.md."""

from attnc.dsl.ir import DType, Variant
from attnc.targets.cuda import hopper
from attnc.targets.cuda.index_schedule import index_tiles


def outruns_triton(variant: Variant, architecture: str) -> bool:
    """What has not been timed stays with Triton: other devices, and other mixes of types."""
    if architecture != "sm_90a":
        return False
    if variant.is_indexer:
        return index_tiles(variant).stages > 0
    timed = variant.dtype, DType.FP8_E4M3, DType.FP8_DS_MLA
    return variant.kv_dtype in timed and hopper.default_knobs(variant) is not None
