"""A call like an earlier one skips the checks of shapes, and that changes nothing but its time."""

import gc
import pickle
import weakref

import pytest
import torch

import attnc
from attnc.call.checks import Checks
from support.calls import Kit, assert_same_bits

KIT = Kit("reference", torch.device("cpu"))


def call_of(q_lens=(1, 3), **options):
    op = attnc.compile("attention fresh { heads = 2; head_dim = 16 }", target="reference")
    return KIT.call(op, q_lens, [9] * len(q_lens), **options)


@pytest.fixture
def checked(monkeypatch):
    """The tokens of each call that was checked in full."""
    seen, stock = [], Checks.call

    def recorded(checks, q, *others):
        seen.append(len(q))
        return stock(checks, q, *others)

    monkeypatch.setattr(Checks, "call", recorded)
    return seen


def test_a_step_s_layers_are_checked_once(checked):
    op = call_of().op
    for q_lens in [1, 3], [2, 3]:
        for layer in range(3):
            KIT.call(op, q_lens, [9, 9], seed=layer).check()
    assert checked == [4, 5]


def test_a_few_forms_may_take_turns_and_old_ones_are_dropped(checked):
    op = call_of().op
    for tokens in 1, 2, 1, 2, 3, 4, 5, 2, 1:
        KIT.call(op, [tokens], [9]).run()
    assert checked == [1, 2, 3, 4, 5, 1]


def test_a_torch_that_cannot_compare_forms_checks_every_call(checked, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    call = call_of()
    assert_same_bits(call.check(), call.check())
    assert checked == [4, 4]


def test_a_tensor_that_changed_in_place_is_checked_again():
    call = call_of()
    call.run()
    call.k.transpose_(1, 2)
    with pytest.raises(attnc.InputError, match="`k_cache`: expected shape"):
        call.run()


def test_a_tensor_in_another_argument_s_place_is_another_form():
    call = call_of()
    call.run()
    assert call.table.shape == (2, 2)
    with pytest.raises(attnc.InputError, match="got neither"):
        call.but(table=None).run(key_range=call.table)


def test_one_tensor_may_be_two_arguments(checked):
    call = call_of()
    shared = call.but(v=call.k)
    assert_same_bits(shared.run(), shared.run())
    assert checked == [4]
    with pytest.raises(attnc.InputError, match="`v_cache`: expected shape"):
        call.but(v=call.k[:1]).run()
    call.check()
    assert checked == [4, 4, 4]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", ["q", "k", "table"])
@pytest.mark.parametrize(
    "spoiled",
    [
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
        torch.Tensor.to_sparse,
    ],
    ids=["nested", "jagged", "sparse"],
)
def test_a_tensor_with_no_strides_is_refused_after_a_right_call(name, spoiled):
    call = call_of()
    call.op(*call.arguments)
    with pytest.raises(attnc.InputError, match="expected a dense tensor"):
        call.op(*call.but(**{name: spoiled(getattr(call, name))}).arguments)


def test_gradients_are_refused_whatever_was_accepted_without_them(checked):
    call = call_of()
    call.q.requires_grad_()
    with torch.no_grad():
        assert_same_bits(call.run(), call.run())
    assert checked == [4]
    with pytest.raises(attnc.InputError, match="no gradient"):
        call.run()


TABLES = """attention tables {
  heads = 2; head_dim = 16; input sinks: f32[heads]; input slopes: f32[requests]
  sink = sinks[h]; score = s * slopes[r]
}"""
SINKS, SLOPES = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0, 5.0])


@pytest.mark.parametrize(
    ("inputs", "text"),
    [
        ({}, "`sinks`: expected the input"),
        ({"sinks": SINKS}, "`slopes`: expected the input"),
        ({"sinks": SINKS, "slope": SLOPES}, "did you mean `slopes`"),
        ({"slopes": SINKS, "sinks": SLOPES}, "`slopes`: expected shape"),
        ({"sinks": SINKS, "slopes": None}, "`slopes`: expected a torch tensor"),
        ({"sinks": SINKS.double(), "slopes": SLOPES}, "`sinks`: expected dtype"),
        ({"sinks": torch.nn.Parameter(SINKS), "slopes": SLOPES}, "no gradient"),
    ],
)
def test_tables_of_inputs_are_part_of_the_form(checked, inputs, text):
    call = KIT.call(attnc.compile(TABLES, target="reference"), [1, 1, 2], [9, 9, 9])
    call.check(sinks=SINKS, slopes=SLOPES)
    call.check(sinks=-SINKS, slopes=-SLOPES)
    assert checked == [4]
    with pytest.raises(attnc.InputError, match=text):
        call.run(**inputs)


def test_addresses_are_checked_on_every_call():
    call = call_of()
    call.run()
    with pytest.raises(attnc.InputError, match="overlaps `q`"):
        call.run(out=call.q.view_as(call.q))

    op = attnc.load("deepseek_v3_mla", target="reference", heads=1, kv_dtype="fp8_ds_mla")
    call = KIT.call(op, [1], [3])
    call.run()
    shifted = torch.zeros(call.k.numel() + 1, dtype=torch.uint8)[1:].view(call.k.shape)
    with pytest.raises(attnc.InputError, match="multiples of 4"):
        call.but(k=shifted).run()


def test_an_op_that_has_run_can_be_pickled():
    call = call_of()
    expected = call.run()
    assert_same_bits(call.but(op=pickle.loads(pickle.dumps(call.op))).run(), expected)


@pytest.mark.lengthy
def test_an_op_keeps_no_tensor_alive():
    call = call_of()
    op, tensors = call.op, [weakref.ref(x) for x in (*call.arguments, call.run()[0])]
    del call
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors), op
