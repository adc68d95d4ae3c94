"""Compiling generated source with libtpu, for a TPU that is not there."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import Variant
from attnc.targets.base import Binary, require_known
from attnc.targets.pallas.dense import as_packed
from attnc.targets.pallas.libtpu import Died, Server
from attnc.targets.pallas.packing import device_shape, packing, refuses_copies, remedy_for_copying
from attnc.targets.pallas.source import shared_source, variant_source

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}
# The sizes of the calls that are compiled.
_TOKENS, _REQUESTS, _CONTEXT, _SLOTS, _FREE_DIM = 512, 32, 8192, 1 << 17, 128
_COMPILER = Server(Path(__file__).with_name("compiler_child.py"))


def _array(dtype: str, *shape: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape}


def variant_calls(variant: Variant) -> dict[str, dict[str, Any]]:
    if refuses_copies(variant) and not packing(variant).in_place:
        remedy = remedy_for_copying(variant)
        raise TargetError(f"a TPU cannot read the cache of `{variant.name}` in place; {remedy}")
    dtype, kv_dtype = variant.dtype.element, variant.kv_dtype.element
    pages, kv_heads = -(-_SLOTS // variant.page), variant.kv_heads
    values = kv_heads, variant.value_dim
    separate = not variant.latent and not variant.fused
    caches = {
        "k_cache": _array(kv_dtype, pages, *device_shape(variant)),
        "v_cache": _array(kv_dtype, pages, *device_shape(variant, "v")) if separate else None,
    }
    sizes: dict[object, int] = {"tokens": _TOKENS, "requests": _REQUESTS, "_": _FREE_DIM}
    inputs = {
        input.name: _array(
            input.type.element, *(d if isinstance(d, int) else sizes[d] for d in input.dims)
        )
        for input in variant.read_inputs
    }
    batch = {
        "q": _array(dtype, _TOKENS, variant.heads, variant.head_dim),
        "cu_q_lens": _array("int32", _REQUESTS + 1),
        "kv_lens": _array("int32", _REQUESTS),
        "block_table": _array("int32", _REQUESTS, -(-_CONTEXT // max(variant.page, 2))),
    }
    append = {
        "k": _array(dtype, _TOKENS, kv_heads, variant.head_dim),
        "v": None if variant.latent else _array(dtype, _TOKENS, *values),
        "slots": _array("int32", _TOKENS),
    }
    if variant.is_indexer:
        return {"index": batch | {"k_cache": caches["k_cache"]} | inputs, "append": append | caches}
    return {"attention": batch | {"return_lse": True} | caches | inputs, "append": append | caches}


def _shared_calls() -> dict[str, dict[str, Any]]:
    out, lse = _array("bfloat16", _TOKENS, 32, 128), _array("float32", 32, _TOKENS)
    return {
        "merge_states": {"out_a": out, "lse_a": lse, "out_b": out, "lse_b": lse},
        "to_slots": {
            "picks": _array("int32", _TOKENS, 2048),
            "request_of_row": _array("int32", _TOKENS),
            "block_table": _array("int32", _REQUESTS, 128),
            "page": 64,
        },
    }


def compile_calls(
    text: str, calls: Mapping[str, Mapping[str, Any]], architecture: str
) -> tuple[Binary, ...]:
    """`calls` gives each entry point's arguments by name; an array is its dtype and shape."""
    require_known("pallas", architecture, TOPOLOGIES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.py").write_text(text, encoding="utf-8")
        job = {"topology": TOPOLOGIES[architecture], "calls": calls}
        (folder / "job.json").write_text(json.dumps(job))
        try:
            result = _COMPILER.ask(name)
        except Died as error:
            raise RuntimeError(f"libtpu did not compile for {architecture}:\n{error}") from None
    if "limit" in result:
        raise TargetError(result["limit"])
    for message in result["warnings"]:
        warnings.warn(message, stacklevel=2)
    return tuple(Binary(**binary) for binary in result["binaries"])


def build(variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
    """A binary's assembly is its compiled XLA program, and its shared bytes are its VMEM."""
    if variant is None:
        return compile_calls(shared_source(), _shared_calls(), architecture)
    return compile_calls(variant_source(variant), variant_calls(as_packed(variant)), architecture)
