"""For tests of the cuda target's Hopper kernel alone, on a GPU or emulated."""

from functools import cache

import pytest
import torch

from support.calls import Kit
from support.machine import cuda_paths, resolved

(PATH,) = (name for name in cuda_paths() if not name.endswith("sm_80"))


def hopper_kit(target, device):
    if resolved(PATH).architecture(device) != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return Kit(target, device)


def picks_with_holes(rows, device):
    """Lists of over four tiles, among 400 keys. The second row's has no key."""
    picks = torch.stack([torch.randperm(420)[:270] - 20 for _ in range(rows)]).clamp(min=-1)
    picks[1] = -1
    return picks.int().to(device)


@cache
def tuned(*settings):
    return resolved(PATH).tuned(dict(settings))


def tiles_of(op, *settings):
    return tuned(*settings).schedule(op.variant).on("sm_90a")
