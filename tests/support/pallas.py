"""Running a generated module on JAX arrays, with settings of a test's own choosing."""

import types
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import torch

import attnc
from attnc import targets
from attnc.targets.pallas import packing
from attnc.verify.layouts import pack
from support.calls import Kit, bits

KIT = Kit("pallas", torch.device("cpu"))
SHOWCASE = ["gpt_oss_local", "llama3", "llama4_chunk", "deepseek_v3_mla", "deepseek_v32_sparse"]
_NEAR = "abs(q // {0} % {1} - k // {0} % {1}) <= {2}".format
# Masks whose keys a kernel must search for.
SEARCHED = {
    "documents": "input doc: i32[requests, _]; mask = causal and doc[r, q] == doc[r, k]",
    "image": f"mask = abs(q // 64 - k // 64) <= 8 and {_NEAR(1, 64, 8)}",
    "video": f"mask = abs(q // 1024 - k // 1024) <= 1 and {_NEAR(64, 16, 3)} and {_NEAR(1, 64, 8)}",
    "dilated": "mask = window(2048) and (q - k) % 4 == 0",
    "bands": "mask = " + " or ".join(f"{600 * n} <= q - k < {600 * n + 64}" for n in range(6)),
    "blocks": "input table: bool[_, _]; mask = causal and table[q // 128, k // 128]",
}


def searched_op(name, **fields):
    return KIT.op(SEARCHED[name], **fields)


def bundled_op(name, **overrides):
    return attnc.load(name, target="pallas", **overrides)


def in_place(name, **overrides):
    """A bundled variant, in the layout that its warning asks for if it has one."""
    variant = bundled_op(name, **overrides).variant
    if packing.packing(variant).in_place:
        return variant
    return replace(variant, layout=packing.fused_layout(variant))


def module_of(variant, backward=False):
    """A copy that no other test shares."""
    target = targets.get("pallas")
    (source,) = (target.backward_sources if backward else target.sources)(variant).values()
    module = types.ModuleType("generated")
    exec(source, module.__dict__)
    return module


def device_module(op):
    """Interpreted, with the block sizes that a device uses."""
    module = module_of(op.variant)
    module.SETTINGS = module.ON_DEVICE._replace(interpret=True)
    return module


def fused_call(op, *lengths, **options):
    call = KIT.call(op, *lengths, **options)
    k, v = pack(op.variant, call.k, call.v)
    return call.but(k=k, v=v)


def padded(call):
    """With its latent cache widened to whole lanes, which hold NaN."""
    wide = call.k.new_empty((*call.k.shape[:-1], -(-call.k.shape[-1] // 128) * 128))
    bits(wide).fill_(-1)
    wide[..., : call.k.shape[-1]] = call.k
    return call.but(k=wide)


def paged_words(call):
    """With each page of its `fp8_ds_index` cache padded to whole words, which hold NaN."""
    pages = call.k.flatten(1)
    pages = torch.nn.functional.pad(pages, (0, -pages.shape[1] % 512), value=0xFF)
    return call.but(k=pages.unflatten(1, (-1, 4, 128)))


def to_jax(value):
    if not isinstance(value, torch.Tensor):
        return value
    dtype = jnp.dtype(str(value.dtype).removeprefix("torch."))
    return jnp.asarray(bits(value).numpy().view(dtype))


def to_torch(array):
    return torch.tensor(np.asarray(array, np.float32)).to(getattr(torch, array.dtype.name))


def run(module, call, **keywords):
    """(out, lse), from arrays of exactly the call's shapes."""
    keywords = {name: to_jax(value) for name, value in call.keywords.items()} | keywords
    results = module.attention(*map(to_jax, call.arguments), return_lse=True, **keywords)
    jax.effects_barrier()
    return tuple(map(to_torch, results))


def run_index(index, call):
    """The picks of a module's `index`, or of an op, from arrays of exactly the call's shapes."""
    q, k, _, *lengths = map(to_jax, call.arguments)
    picks = index(q, k, *lengths, **{name: to_jax(x) for name, x in call.keywords.items()})
    jax.effects_barrier()
    return torch.tensor(np.asarray(picks))
