"""Lowers Pallas's modules to Mosaic, the TPU compiler's input. That needs no libtpu."""

import jax

from attnc.targets.pallas.compiler import variant_calls
from support.pallas import module_of

CHIPS = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


def _exported(function, architecture, /, *arguments, **keywords):
    chip = jax.sharding.AbstractDevice(CHIPS[architecture], 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        export = jax.export.export(jax.jit(function), platforms=["tpu"])
        return export(*arguments, **keywords).mlir_module()


def lower(variant, architecture="v6e"):
    """Its attention or its indexing, at the sizes that `attnc verify --arch` compiles."""
    module = module_of(variant)
    module.SETTINGS = module.ON_DEVICE
    name, given = next(iter(variant_calls(variant).items()))
    arrays = {
        key: jax.ShapeDtypeStruct(value["shape"], value["dtype"])
        for key, value in given.items()
        if isinstance(value, dict)
    }
    return _exported(lambda arrays: getattr(module, name)(**given | arrays), architecture, arrays)


def lower_backward(variant, architecture="v6e", requests=4):
    """For 8,192 tokens."""
    module, like = module_of(variant, backward=True), jax.ShapeDtypeStruct
    module.SETTINGS = module.ON_DEVICE
    tokens, dtype = 8192, variant.dtype.element
    sizes = {"tokens": tokens, "requests": requests, "_": 1024}
    inputs = {
        each.name: like([sizes.get(dim, dim) for dim in each.dims], each.type.element)
        for each in variant.read_inputs
    }
    q, out = (
        like((tokens, variant.heads, n), dtype) for n in (variant.head_dim, variant.value_dim)
    )
    k, v = (like((tokens, variant.kv_heads, x.shape[2]), dtype) for x in (q, out))
    results = out, like((variant.heads, tokens), "float32")
    offsets, lengths = like((requests + 1,), "int32"), like((requests,), "int32")
    arguments = q, k, None if variant.latent else v, offsets, lengths, results, results
    return _exported(module.backward, architecture, *arguments, kv_starts=lengths, **inputs)
