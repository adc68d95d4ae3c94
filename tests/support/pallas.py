"""Running a generated module on JAX arrays, with settings of a test's own choosing."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import torch

import attnc
from attnc import targets
from support.calls import Kit, bits

KIT = Kit("pallas", torch.device("cpu"))


def bundled_op(name, **overrides):
    return attnc.load(name, target="pallas", **overrides)


def module_of(variant):
    """A copy that no other test shares."""
    (source,) = targets.get("pallas").sources(variant).values()
    module = types.ModuleType("generated")
    exec(source, module.__dict__)
    return module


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
