"""Format 1's settings, as format 2 has them.

Format 1 left out the CUDA knobs that a search could not vary, and took them from the defaults.
tests/tune/format_1/ has the schedules that this gave. If a default changes, put its old value here.
"""

from attnc.dsl.ir import Variant

# A mask that lets a row see no more keys than these is a window.
_BOUNDED = 1 << 16


def every_knob(variant: Variant, target: str, settings: dict[str, int]) -> dict[str, int]:
    """Settings that cannot be used stay as they are, for their own variant to report."""
    if target != "cuda" or not settings or variant.is_indexer:
        return settings
    from attnc.targets.cuda import hopper  # slow to import, and few files need it

    seen = hopper.far_keys(variant)
    is_window = seen is not None and seen <= _BOUNDED
    # Such a variant had the defaults of two consumers, unless its settings asked for three.
    has_two = is_window and max(variant.head_dim, variant.value_dim) > 64
    has_two &= settings.get("consumers", 2) == 2
    # So had one whose cache is converted.
    has_two |= variant.kv_dtype is not variant.dtype
    defaults = hopper.defaults.default_knobs(variant, 2 if has_two else None) or {}
    # Three consumers started one product at a time, but for the narrowest values.
    if defaults.get("consumers") == 3 and variant.value_dim > 64:
        defaults |= {"overlap": 0}
    knobs = defaults | settings
    # The kernel for values of over 256 channels no longer takes turns.
    return knobs | {"turns": 0} if variant.value_dim > 256 and "turns" in knobs else knobs
