"""What a batch could change in a batch-invariant request, beside the choice of its splits."""

import pytest
import torch

from support.calls import Kit, assert_same_bits

pytestmark = pytest.mark.cuda_only


@pytest.fixture
def op_and_kit(target, device):
    kit = Kit(target, device)
    declared = "input picks: i32[tokens, _]"
    return kit.op(declared, head_dim=16, keys="picks", batch_invariant="true"), kit


def test_holes_that_pad_a_list_change_no_bit(op_and_kit):
    op, kit = op_and_kit
    picks = torch.randperm(3200, generator=torch.Generator().manual_seed(0))[None, :500]
    picks = picks.int().to(kit.device)
    call = kit.call(op, [1], [3200])
    padded = torch.nn.functional.pad(picks, (0, 700), value=-1)
    assert_same_bits(call.run(picks=padded), call.check(picks=picks))


def test_the_workspace_holds_every_request_s_most_splits(op_and_kit):
    """Under a forced count it always has room, so equal bits show that no request ran out."""
    op, kit = op_and_kit
    picks = torch.randint(8000, (9, 300), generator=torch.Generator().manual_seed(0))
    call = kit.call(op, [4, 4, 1], [8200] * 3, picks=picks.int().to(kit.device))
    assert_same_bits(call.run(), call.run(splits=8))
