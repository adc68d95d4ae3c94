"""The ragged paged attention calls against tpu-inference's reference functions."""

import inspect
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from attnc import InputError, compat
from support import recipes
from support.tpu_inference import kernel_file

# Three heads leave rows of padding in a 16-bit or 8-bit cache, and heads of 80 leave lanes.
HEADS, KV_HEADS, PAGE, WIDTH = 6, 3, 16, 3
LIVE, TOKENS = 6, 8
F32_TOLERANCE = 2e-5
# In bf16 their reference rounds logits, weights and outputs: four units of an output near 1.
BF16_TOLERANCE = 2**-5


@pytest.fixture
def theirs(monkeypatch):
    return partial(kernel_file, monkeypatch=monkeypatch)


def names(head_dim):
    suffix = "_hd64" if head_dim == 64 else ""
    return f"kernel{suffix}", f"ragged_paged_attention{suffix}"


def arguments(theirs, head_dim, dtype="float32", kv_dtype=None):
    """Two live requests. Their reference compiles anew for each shape, so the two are alike."""
    random, kv_dtype = np.random.default_rng(0), jnp.dtype(kv_dtype or dtype)

    def normal(dtype, *shape):
        return random.normal(size=shape).astype(jnp.dtype(dtype))

    pages = 3 * WIDTH
    shape = theirs(names(head_dim)[0]).get_kv_cache_shape(pages, PAGE, KV_HEADS, head_dim, kv_dtype)
    data = [normal(dtype, TOKENS, HEADS, head_dim)]
    data += [*normal(kv_dtype, 2, TOKENS, KV_HEADS, head_dim), normal(kv_dtype, *shape)]
    # The third request is past `distribution[2]`, and would be a live one if it were read.
    batch = [33, 33, 20], random.permutation(pages), [0, 3, LIVE, TOKENS], [0, 0, 2]
    return [*data, *(np.array(x, np.int32) for x in batch)]


def expected_of(theirs, given, **options):
    module, name = names(given[0].shape[2])
    return getattr(theirs(module), f"ref_{name}")(*map(jnp.asarray, given), **options)


def as_torch(x):
    wide = torch.tensor(np.float32(x) if x.dtype != np.int32 else x)
    return wide.to(getattr(torch, x.dtype.name))


def as_numpy(x):
    return x.float().numpy() if torch.is_tensor(x) else np.float32(x)


def ours(given, convert=as_torch, **options):
    """On torch tensors the reference target runs, and nothing is compiled."""
    call = getattr(compat, names(given[0].shape[2])[1])
    return call(*map(convert, given), **options)


def assert_agree(result, expected, tolerance=F32_TOLERANCE):
    out, cache = map(as_numpy, result)
    np.testing.assert_array_equal(cache, as_numpy(expected[1]))
    np.testing.assert_allclose(out[:LIVE], as_numpy(expected[0]), rtol=0, atol=tolerance)
    assert out.shape[0] == TOKENS and not out[LIVE:].any()


EVERYTHING = {
    "sm_scale": 0.1,
    "sliding_window": 20,
    "soft_cap": 3.0,
    "k_scale": 0.5,
    "v_scale": 2.0,
}
OPTIONS = {
    "defaults": {},
    "window": {"sm_scale": 0.1, "sliding_window": 2},
    "everything": EVERYTHING,
    "query scale": {"sm_scale": 0.1, "q_scale": 0.5, "mask_value": -1e30},
}
SINKS = np.linspace(-1, 4, HEADS, dtype=np.float32)


@pytest.mark.lengthy
@pytest.mark.parametrize("head_dim", [80, 64])
@pytest.mark.parametrize("name", OPTIONS)
def test_output_and_cache_agree(theirs, name, head_dim):
    given = arguments(theirs, head_dim) + [SINKS] * (head_dim == 64 and name != "defaults")
    assert_agree(ours(given, **OPTIONS[name]), expected_of(theirs, given, **OPTIONS[name]))


@pytest.mark.lengthy
@pytest.mark.parametrize("convert", [as_torch, jnp.asarray], ids=["torch", "jax"])
def test_offsets_past_the_live_requests_may_fall(theirs, convert):
    given = arguments(theirs, 80)
    expected = expected_of(theirs, given, sm_scale=0.1)
    given[4][2], given[6][3] = -7, -1
    assert_agree(ours(given, convert, sm_scale=0.1), expected)


def test_with_no_causal_mask(theirs):
    given, options = arguments(theirs, 80), {"use_causal_mask": False, "sm_scale": 0.1}
    expected = expected_of(theirs, given, **options)
    assert_agree(ours(given, skip_kv_mask=True, **options), expected)
    # Their kernel keeps a window's left side here, though their reference does not. So a request's
    # last row has the causal result, and its first row sees two more keys.
    windowed = expected_of(theirs, given, sm_scale=0.1, sliding_window=4)[0]
    out = as_numpy(ours(given, sliding_window=4, **options)[0])
    np.testing.assert_allclose(out[2], windowed[2], rtol=0, atol=F32_TOLERANCE)
    assert np.abs(out[0] - windowed[0]).max() > 0.1


def test_a_sink_works_at_any_head_size(theirs):
    """Their only sink is in the kernel for 64, which zeros in the other channels turn into 80."""
    narrow, wide = arguments(theirs, 64), arguments(theirs, 80)
    wide[:3] = (np.pad(x, ((0, 0), (0, 0), (0, 16))) for x in narrow[:3])
    wide[3] = np.pad(narrow[3].reshape(-1, PAGE, 6, 1, 64), [(0, 0)] * 4 + [(0, 64)])
    wide[4:] = narrow[4:]
    out = as_numpy(ours([*wide, SINKS], **EVERYTHING)[0])
    expected = expected_of(theirs, [*narrow, SINKS], **EVERYTHING)[0]
    np.testing.assert_allclose(out[:LIVE, :, :64], expected, rtol=0, atol=F32_TOLERANCE)


def test_a_shared_cache_is_only_read(theirs):
    given = arguments(theirs, 80)
    expected = expected_of(theirs, given, **EVERYTHING)
    given[1:4] = given[1] * np.nan, given[2] * np.nan, np.array(expected[1])
    assert_agree(ours(given, update_kv_cache=False, **EVERYTHING), expected)


@pytest.mark.parametrize("head_dim", [80, 64])
def test_an_fp8_cache_with_quantised_queries(theirs, head_dim):
    """Their reference rounds its weights to the cache's type, so it gets the values in f32."""
    given = arguments(theirs, head_dim, "float32", "float8_e4m3fn")
    out, cache = ours(given, q_scale=2.0**-8, **EVERYTHING)

    def widened(packed):
        rows = np.float32(packed).reshape(*packed.shape[:2], -1, 1, 128)
        return rows[:, :, : KV_HEADS * (1 if head_dim == 64 else 2)]

    q = np.float32((given[0] * 256).clip(-448, 448).astype(given[3].dtype)) / 256
    wide = [q, np.float32(given[1]), np.float32(given[2]), widened(given[3]), *given[4:]]
    assert_agree((out, widened(as_numpy(cache))), expected_of(theirs, wide, **EVERYTHING))


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_dim", [80, 64])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_packed_cache_is_updated_as_theirs_is(theirs, kv_dtype, head_dim):
    given = arguments(theirs, head_dim, "bfloat16", kv_dtype)
    out, cache = ours(given, jnp.asarray, q_scale=1.0)
    assert out.dtype == jnp.bfloat16
    expected = expected_of(theirs, given, q_scale=1.0)[1]
    np.testing.assert_array_equal(as_numpy(cache), as_numpy(expected))


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_dim", [80, 64])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_they_agree_on_pallas_under_jit(theirs, dtype, head_dim):
    given, options = arguments(theirs, head_dim, dtype), EVERYTHING | {"v_scale": 1.0}
    call = jax.jit(partial(getattr(compat, names(head_dim)[1]), **options), donate_argnums=3)
    tolerance = F32_TOLERANCE if dtype == "float32" else BF16_TOLERANCE
    assert_agree(call(*map(jnp.asarray, given)), expected_of(theirs, given, **options), tolerance)


@pytest.mark.exhaustive
def test_out_dtype_widens_the_sums_and_the_result(theirs):
    given = arguments(theirs, 80, "bfloat16")
    out, _ = ours(given, jnp.asarray, out_dtype=jnp.float32, **EVERYTHING)
    assert out.dtype == jnp.float32
    wide = [np.float32(x) for x in given[:3]] + [np.float32(given[3]).reshape(-1, PAGE, 6, 1, 128)]
    expected = expected_of(theirs, wide + given[4:], **EVERYTHING)[0]
    np.testing.assert_allclose(out[:LIVE], expected, rtol=0, atol=F32_TOLERANCE)


@pytest.mark.lengthy
def test_the_manual_s_recipe(theirs):
    given = [*arguments(theirs, 64), SINKS]
    expected = expected_of(theirs, given, sm_scale=0.125, sliding_window=32)
    parameters = inspect.signature(compat.ragged_paged_attention_hd64).parameters
    arrays = dict(zip(parameters, map(jnp.asarray, given), strict=False))
    made = recipes.run("compat.md", "tpu-inference", **arrays)
    assert_agree((made["out"], made["kv_cache"]), expected)


@pytest.mark.parametrize("head_dim", [80, 64])
def test_the_signatures_are_theirs(theirs, head_dim):
    module, name = names(head_dim)
    original = inspect.signature(getattr(theirs(module), name)).parameters
    parameters = inspect.signature(getattr(compat, name)).parameters
    assert [each for each in parameters if each in original] == list(original)
    for each in original.values():
        assert parameters[each.name].kind == each.kind
        assert parameters[each.name].default == each.default or each.name == "mask_value"


WRONG = [
    (80, "d_block_sizes", (1, 16, 1, 16)),
    (80, "p_block_sizes", (1, 16, 1, 16)),
    (80, "m_block_sizes", (1, 16, 1, 16)),
    (80, "vmem_limit_bytes", 1 << 20),
    (80, "disable_bounds_checks", False),
    (80, "disable_semaphore_checks", False),
    (80, "skip_kv_mask", True),
    (80, "out_dtype", "int8"),
    (80, "soft_cap", 0.0),
    (80, "sliding_window", 0),
    (80, "k_scale", "1"),
    (80, "attention_sink", torch.ones(2)),
    (64, "num_kv_pages_per_block", 1),
    (64, "num_queries_per_block", 1),
    (64, "debug_mode", True),
    (64, "mask_value", -10.0),
    (64, "chunk_prefill_size", 0),
]


@pytest.mark.parametrize(("head_dim", "name", "value"), WRONG, ids=[case[1] for case in WRONG])
def test_a_keyword_is_refused_by_name(theirs, head_dim, name, value):
    with pytest.raises(InputError, match=f"^`{name}`: "):
        ours(arguments(theirs, head_dim), **{name: value})


@pytest.mark.parametrize("place", range(1, 8))
def test_a_wrong_array_is_refused_by_name_and_the_cache_is_kept(theirs, place):
    given = arguments(theirs, 80)
    given[place] = given[place][..., :-1] if place != 4 else np.float32(given[place])
    given = list(map(jnp.asarray, given))
    name = list(inspect.signature(compat.ragged_paged_attention).parameters)[place]
    with pytest.raises(InputError, match=f"^`{name}`: expected"):
        compat.ragged_paged_attention(*given)
    assert not given[3].is_deleted()


def test_importing_needs_neither_torch_nor_jax():
    script = (
        "import sys; sys.modules.update(torch=None, jax=None);"
        "import attnc; print(attnc.compat.ragged_paged_attention.__name__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "ragged_paged_attention\n"
