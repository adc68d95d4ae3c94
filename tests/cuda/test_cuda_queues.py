"""The planner's two queues, which the blocks of one launch drain between them."""

import pytest

from support.calls import Kit, assert_same_bits

pytestmark = pytest.mark.cuda_only


@pytest.fixture
def kit(target, device):
    return Kit(target, device)


def test_more_requests_than_the_planner_has_threads(kit):
    q_lens = [(0, 1, 1, 2)[r % 4] if r % 100 else 70 for r in range(300)]
    kit.call(kit.op(), q_lens, [1 + r * 7 % 90 for r in range(300)], padding=3).check()


def test_a_plan_serves_again_once_its_queues_are_drained(kit):
    call = kit.call(kit.op(heads=4, kv_heads=2), [1, 250, 3, 1, 40], [3000, 250, 9, 130, 400])
    plan = call.plan()
    first = call.check(plan=plan)
    for _ in range(2):
        assert_same_bits(call.run(plan=plan), first)


def test_a_long_prompt_that_goes_a_few_heads_at_a_time(kit):
    tokens = 8000 if kit.device.type == "cuda" else 400
    op = kit.op(heads=16, kv_heads=4, head_dim=16, mask="window(3)")
    kit.call(op, [tokens], [tokens]).check()
