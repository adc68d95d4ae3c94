"""JAX arrays through the public interface, eagerly and under `jax.jit`."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import attnc
from attnc import InputError

pytestmark = pytest.mark.pallas

jax = pytest.importorskip("jax")
jnp = jax.numpy

SPEC = """
attention probe {
  heads = 2; kv_heads = 1; head_dim = 16; page = 4; dtype = f32
  input span: i32
  input sinks: f32[heads]
  mask = window(span)
  sink = sinks[h]
}
"""


def ints(*values):
    return jnp.array(values, jnp.int32)


def arguments(**changes):
    """q = 0, and a slot's value is its number: a row's output is the mean of the slots it sees."""
    return {
        "q": jnp.zeros((3, 2, 16)),
        "k_cache": jnp.ones((5, 4, 1, 16)),
        "v_cache": jnp.arange(20.0).reshape(5, 4, 1, 1) * jnp.ones(16),
        "cu_q_lens": ints(0, 1, 3),
        "kv_lens": ints(10, 5),
        "block_table": ints([0, 1, 2], [3, 4, -1]),
        "span": 3,
        "sinks": jnp.full(2, -jnp.inf),
    } | changes


def assert_means(out, means):
    assert isinstance(out, jax.Array) and out.dtype == jnp.float32
    expected = np.broadcast_to(np.reshape(means, (-1, 1, 1)), (len(means), 2, 16))
    np.testing.assert_allclose(out, expected, rtol=1e-5)


def refusal(function, *positional, **keywords):
    with pytest.raises(InputError) as caught:
        function(*positional, **keywords)
    return str(caught.value)


@pytest.fixture(scope="module")
def op():
    return attnc.compile(SPEC)


def test_a_call_is_the_same_eagerly_and_under_jit(op):
    call = partial(op, return_lse=True)
    for out, lse in call(**arguments(), check=True), jax.jit(call)(**arguments()):
        assert_means(out, [8, 14, 15])
        np.testing.assert_allclose(lse, np.full((2, 3), np.log(3)), rtol=1e-5)


def test_other_spellings_of_scalars(op):
    assert_means(op(**arguments(span=ints(1))), [9, 15, 16])
    traced = jax.eval_shape(op, **arguments(v_scale=2))
    assert (traced.shape, traced.dtype) == ((3, 2, 16), jnp.float32)
    assert "`span`: expected dtype int32" in refusal(jax.jit(op), **arguments(span=2.5))


def test_a_program_may_have_64_bit_types(op):
    call, new = arguments(), jnp.full((2, 1, 16), 12.0)
    states, picks = [call["q"], jnp.zeros((2, 3))] * 2, (ints([5]), ints(0), ints([7, 2]))
    with jax.enable_x64(True):
        slots = jnp.array([9, 2**32 + 8])
        caches = op.append(new, new, call["k_cache"], call["v_cache"], slots)
        call["k_cache"], call["v_cache"] = caches
        assert_means(jax.jit(op)(**call, v_scale=2.0), [18, 28, 30])
        assert [x.dtype for x in attnc.merge_states(*states)] == [jnp.float32] * 2
        found = attnc.to_slots(*picks, page=4)
        assert (found.dtype, found.tolist()) == (jnp.int32, [[9]])


@pytest.mark.exhaustive
def test_an_int64_input_never_wraps(op):
    call = arguments()
    with jax.enable_x64(True):
        assert_means(jax.jit(op)(**call | {"span": jnp.array([3])}), [8, 14, 15])
        assert jnp.isnan(jax.jit(op)(**call | {"span": jnp.array([2**32 + 3])})).all()
        q, k = jnp.zeros((1, 2, 4, 16), jnp.float32), jnp.ones((1, 1, 4, 16), jnp.float32)
        dense = jax.jit(partial(op.dense, q, k, k, sinks=call["sinks"], return_lse=True))
        for span in 3, 2**32 + 3:
            out, lse = dense(span=jnp.array([span]))
            assert (jnp.isnan(out[..., 0] + lse) == (span > 3)).all() and out.dtype == q.dtype


def test_an_fp8_cache_is_not_bytes():
    op, new = attnc.compile(SPEC, kv_dtype="fp8_e4m3"), jnp.full((1, 1, 16), 1000.0)
    raw = jnp.zeros((2, 1, 4, 1, 16), jnp.uint8)
    assert "expected dtype float8_e4m3fn, got uint8" in refusal(op.append, new, new, *raw, ints(0))
    k_cache, _ = op.append(new, new, *raw.view(jnp.float8_e4m3fn), ints(1))
    assert k_cache[0, :, 0, 0].tolist() == [0, 448, 0, 0]


def test_a_plan_leaves_one_jitted_function_and_enters_another(op):
    call = arguments()
    make = jax.jit(partial(op.plan, tokens=3))
    attend = jax.jit(lambda plan, call: op(**call, plan=plan))
    for ranges, means in ([[0, 9], [3, 9]], [7.5, 15, 15.5]), ([[9, 10], [0, 3]], [9, 13.5, 14]):
        plan = make(call["cu_q_lens"], call["kv_lens"], key_range=ints(*ranges), span=3)
        assert isinstance(plan, attnc.Plan)
        assert_means(attend(plan, call | {"key_range": ints(*ranges)}), means)
    stale = arguments(cu_q_lens=ints(0, 2, 3), kv_lens=ints(9, 5), span=2)
    assert_means(attend(plan, stale | {"key_range": ints([0, 9], [0, 9])}), [6.5, 7.5, 15.5])
    assert "pass the range to the call too" in refusal(op, **call, plan=plan)


def test_append_donates_the_caches(op):
    call = arguments()
    old = call["k_cache"], call["v_cache"]
    new = jnp.full((2, 1, 16), 24.0)
    call["k_cache"], call["v_cache"] = op.append(new, new, *old, ints(9, -1), v_scale=2.0)
    assert all(cache.is_deleted() for cache in old)
    assert_means(op(**call), [9, 14, 15])
    assert "donated or deleted" in refusal(op, **call | {"v_cache": old[1]})
    cache = call["k_cache"]
    assert "memory of its own" in refusal(op.append, new, new, cache, cache, ints(0))


def test_a_jitted_layer_fills_and_reads_a_fused_cache():
    op = attnc.compile(SPEC, target="pallas", layout="concat")

    @partial(jax.jit, donate_argnums=0)
    def layer(cache, call):
        rows = (call.pop(name).reshape(20, 1, 16) for name in ("k_cache", "v_cache"))
        cache, nothing = op.append(*rows, cache, None, jnp.arange(20))
        return op(k_cache=cache, v_cache=nothing, **call), cache

    out, cache = layer(jnp.zeros((5, *op.variant.cache_shape)), arguments())
    assert_means(out, [8, 14, 15])
    assert cache[2, 1, 0, 0, :33].tolist() == [1] * 16 + [9] * 16 + [0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_shared_operations(wrap):
    ones, zeros = jnp.ones((1, 2, 16)), jnp.zeros((2, 1))
    out, lse = wrap(attnc.merge_states)(ones, zeros, 5 * ones, zeros + np.log(3))
    assert_means(out, [4])
    np.testing.assert_allclose(lse, np.full((2, 1), np.log(4)), rtol=1e-5)
    slots = wrap(partial(attnc.to_slots, page=4))(ints([5, -1, 8]), ints(0), ints([7, 2]))
    assert isinstance(slots, jax.Array) and slots.tolist() == [[9, -1, -1]]


def test_empty_batches(op):
    none = {"cu_q_lens": ints(0), "kv_lens": ints(), "block_table": jnp.zeros((0, 3), jnp.int32)}
    plan = op.plan(none["cu_q_lens"], none["kv_lens"], tokens=3, span=3)
    out, lse = op(**arguments(**none), plan=plan, return_lse=True, check=True)
    assert_means(out, [0, 0, 0])
    assert lse.tolist() == [[-np.inf] * 3] * 2
    assert attnc.to_slots(ints([1]), ints(0), none["block_table"], 4).tolist() == [[-1]]
    out, lse = attnc.merge_states(out[:0], lse[:, :0], out[:0], lse[:, :0])
    assert (out.shape, lse.shape) == ((0, 2, 16), (2, 0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", np.zeros((3, 32), np.float32)),
        ("q", np.zeros((3, 2, 16), np.float16)),
        ("v_cache", np.zeros((4, 4, 1, 16), np.float32)),
        ("kv_lens", np.zeros(2, np.float32)),
        ("kv_lens", np.array([13, 5], np.int32)),
        ("block_table", np.array([[0, -1, 2], [3, 4, -1]], np.int32)),
        ("cu_q_lens", np.array([0, 3, 2], np.int32)),
        ("k_scale", np.ones(3, np.float32)),
        ("span", np.ones(2, np.int32)),
        ("sinks", np.ones(3, np.float32)),
    ],
)
def test_a_wrong_argument_gets_the_message_that_a_tensor_gets(op, name, value):
    call = arguments(**{name: jnp.asarray(value)})
    tensors = {n: x if isinstance(x, int) else torch.tensor(np.array(x)) for n, x in call.items()}
    message = refusal(op, **call, check=True)
    assert message.startswith(f"`{name}`")
    assert message == refusal(op, **tensors, check=True).replace("torch.", "")


def test_check_allows_a_freed_page_but_cannot_read_a_tracer(op):
    freed = arguments(block_table=ints([-1, 1, 2], [3, 4, -1]))
    assert_means(op(**freed, check=True), [8, 14, 15])
    assert "outside `jax.jit`" in refusal(jax.jit(partial(op, check=True)), **freed)


def test_nothing_is_written_in_place(op):
    call = arguments()
    lengths = partial(op.plan, call["cu_q_lens"], call["kv_lens"], tokens=3, span=3)
    merge = partial(attnc.merge_states, *[call["q"], jnp.zeros((2, 3))] * 2)
    for function, name, value in [
        (partial(op, **call), "out", call["q"]),
        (lengths, "out", lengths()),
        (merge, "out", call["q"]),
        (merge, "lse_out", jnp.zeros((2, 3))),
    ]:
        assert refusal(function, **{name: value}).startswith(f"`{name}`: expected None, as JAX")


def test_libraries_do_not_mix(op):
    for name, value in [
        ("q", torch.zeros(3, 2, 16)),
        ("kv_lens", torch.zeros(2, dtype=torch.int32)),
        ("k_scale", torch.ones(1)),
        ("span", torch.ones(1, dtype=torch.int32)),
    ]:
        assert "never both" in refusal(op, **arguments(**{name: value}))
    lengths = torch.tensor([0, 1, 3]).int(), torch.tensor([10, 5]).int()
    plan = op.plan(*lengths, tokens=3, span=3)
    assert "a plan on JAX arrays, got one on cpu" in refusal(op, **arguments(), plan=plan)


@pytest.mark.parametrize("target", ["reference", "triton"])
def test_other_targets_refuse_jax_arrays(target):
    text = f'the {target} target takes torch tensors, and got JAX arrays; use target="pallas"'
    assert text in refusal(attnc.compile(SPEC, target=target), **arguments())
    assert text in refusal(attnc.to_slots, ints([1]), ints(0), ints([1]), 4, target)


AFTER_A_FORK = """
import os, signal, attnc, {library} as xp
op = attnc.compile("attention a {{ heads = 1; head_dim = 16; dtype = f32 }}", target="pallas")
ints = lambda *values: xp.asarray(values, dtype=xp.int32)
q, cache, lse = xp.ones((1, 1, 16)), xp.ones((1, 16, 1, 16)), xp.ones((1, 1))
call, states = (q, cache, cache, ints(0, 1), ints(2), ints([0])), (q, lse, q, lse)
print(float(op(*call)[0, 0, 0]), flush=True)
if os.fork() == 0:
    signal.alarm(30)
    for run in lambda: op(*call), lambda: attnc.merge_states(*states, target="pallas"):
        try:
            run()
        except attnc.TargetError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow(but={"library": ["jax.numpy"]})
@pytest.mark.parametrize("library", ["jax.numpy", "torch"])
def test_a_forked_child_is_told_to_spawn(library):
    command = [sys.executable, "-c", AFTER_A_FORK.format(library=library)]
    lines = subprocess.check_output(command, text=True, timeout=300).splitlines()
    assert lines == ["1.0", *["JAX does not survive a fork; start processes with `spawn`"] * 2]


ONE_LIBRARY = """
import sys
{prepare}
import attnc
op = attnc.compile("attention a {{ heads = 1; head_dim = 16; page = 4; dtype = f32 }}")
ints = lambda *values: xp.asarray(values, dtype=xp.int32)
one = xp.ones((1, 1, 16))
caches = op.append(one, 3 * one, xp.zeros((1, 4, 1, 16)), xp.zeros((1, 4, 1, 16)), ints(0))
lengths = ints(0, 1), ints(2)
plan = op.plan(*lengths, tokens=1)
part = op(0 * one, *caches, *lengths, ints([0]), plan=plan, check=True, return_lse=True)
out, _ = attnc.merge_states(*part, *part)
print(float(out[0, 0, 0]), *filter(sys.modules.get, ["jax", "torch"]))
"""


@pytest.mark.parametrize(
    ("library", "prepare"),
    [
        ("jax", "sys.modules['torch'] = None; import jax.numpy as xp"),
        ("torch", "import torch as xp"),
    ],
    ids=["jax", "torch"],
)
def test_neither_library_needs_the_other(library, prepare):
    command = [sys.executable, "-c", ONE_LIBRARY.format(prepare=prepare)]
    assert subprocess.check_output(command, text=True).split() == ["1.5", library]
