"""An op is the same op in a copy of a model, and under any of torch's global modes."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch

import attnc
from support.calls import SINK, assert_same_bits


def test_a_called_op_and_its_plan_can_be_copied(kit):
    call = kit.call(kit.op(SINK), [1, 3], [40, 9], sinks=kit.floats([1]))
    model = torch.nn.Module()
    model.op, model.plan = call.op, call.plan(splits=2)
    expected, model.op.layer = call.check(plan=model.plan), 3
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.op is not call.op and repr(twin.op) == repr(call.op) and twin.op.layer == 3
        assert_same_bits(call.but(op=twin.op).run(plan=twin.plan), expected)


@contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


MODES = {
    "float64": lambda on: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "float16": lambda on: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
    "default device": lambda on: torch.device("meta"),
    "autocast": lambda on: torch.autocast(on.type, torch.bfloat16),
    "inference": lambda on: torch.inference_mode(),
    "matmul precision": lambda on: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.parametrize("mode", MODES)
def test_global_modes_change_nothing(kit, mode):
    op = kit.op(SINK, "input doc: i32[_]", mask="causal and doc[q] == doc[k]", dtype="f32")
    inputs = {"sinks": kit.floats([0.1]), "doc": kit.ints([0] * 16 + [1] * 24)}
    call = kit.call(op, [1, 3], [40, 9], k_scale=0.3, **inputs)
    call.table[0, 0] = -1
    indexing = kit.call(kit.op(kind="indexer", top=4, dtype="f32"), [2], [20])
    new, slots = kit.normal(1, 1, 64), call.table[1, :1] * 16

    def step():
        op.append(new, new, call.k, call.v, slots, k_scale=0.3, check=True)
        first = op(*call.arguments, return_lse=True, check=True, **call.keywords)
        second = call.run(plan=call.plan(splits=2, doc=inputs["doc"]))
        merged = attnc.merge_states(*first, *second, target=kit.target)
        picks = indexing.index()
        rows = torch.zeros_like(picks[:, 0])
        return *first, *merged, picks, attnc.to_slots(picks, rows, call.table, 16, kit.target)

    with MODES[mode](kit.device):
        got = step()
    assert_same_bits(got, step())


def test_a_bound_on_the_rows_may_be_a_tensor(kit):
    call = kit.call(kit.op(), [1, 3], [40, 9])
    bound = call.cu_q_lens.diff().max()
    call.check(max_q_len=bound, check=True)
    call.check(plan=call.plan(max_q_len=bound))


@pytest.mark.slow("pallas", "sycl")
@pytest.mark.filterwarnings("ignore::attnc.SpecWarning")
@pytest.mark.emulated("sm_80")
@pytest.mark.parametrize("score", ["s", "s + self + 0 * lse[h, t]"], ids=["unread", "read"])
def test_an_input_may_have_a_name_that_a_target_uses(kit, score):
    op = kit.op("input lse: f32[heads, tokens]; input self: f32", score=score)
    given, batch = kit.floats([[1, 2]]), kit.call(op, [2], [9]).arguments
    _, lse = op(*batch, lse=given, self=1.0, return_lse=True)
    assert given.tolist() == [[1, 2]]
    _, plain = kit.op()(*batch, return_lse=True)
    torch.testing.assert_close(lse, plain if score == "s" else plain + 1)
