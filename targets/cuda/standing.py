"""Where this target is the faster choice. docs/performance.md has the times behind the rule."""

import numpy as np

from attnc.codegen import evaluate
from attnc.codegen.lower import lower
from attnc.dsl.ir import Variant
from attnc.targets.cuda.schedule import schedule

# An item takes some microseconds to claim and set up, which a shorter walk does not repay.
_LEAST_KEYS = 512
_FEW_HEADS = 16


def outruns_triton(variant: Variant, architecture: str) -> bool:
    """What has not been timed stays with Triton: other devices, other caches, masks with inputs."""
    lowered = lower(variant)
    if variant.is_indexer or variant.batch_invariant:
        return False
    if variant.key_block > 1 or variant.keys_by_head:
        return False
    if architecture != "sm_90a" or schedule(variant).hopper is None:
        return False
    if variant.kv_dtype is not variant.dtype or lowered.inputs_of(lowered.visible, lowered.score):
        return False
    if lowered.tile_test or (variant.latent and variant.group <= _FEW_HEADS):
        return False
    # The last row of a long request, which ends any chunk that is a power of two.
    kv_len = 1 << 24
    numbers = {"q": kv_len - 1, "q_len": 1, "kv_len": kv_len, "k_stop": kv_len}
    row_keys = lowered.splitting.row_keys
    names = {name: np.int32(numbers.get(name, 0)) for name in row_keys.names}
    return bool(evaluate.run(row_keys, names)["keys"] >= _LEAST_KEYS)
