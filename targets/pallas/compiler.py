"""Compiling generated source with libtpu, for a TPU that is not there.

Left to itself libtpu asks a cloud metadata server what machine it is on. So it is only ever loaded
in a child process that is told not to, and that has no network where the system allows that.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from attnc.dsl.errors import TargetError
from attnc.dsl.ir import DType, Type, Variant
from attnc.targets.base import Binary
from attnc.targets.pallas import source

TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}
LIBTPU_VARIABLE = "ATTNC_LIBTPU"

_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "JAX_PLATFORMS": "cpu",
}
DTYPES = {DType.BF16: "bfloat16", DType.F32: "float32", DType.FP8_E4M3: "float8_e4m3fn"}
_TYPES = {Type.BOOL: "bool", Type.I32: "int32", Type.F32: "float32"}
# The sizes of the calls that are compiled.
_TOKENS, _REQUESTS, _CONTEXT, _SLOTS, _FREE_DIM = 512, 32, 8192, 1 << 17, 128


def libtpu_folder() -> Path:
    """The folder that holds the `libtpu` package."""
    if chosen := os.environ.get(LIBTPU_VARIABLE):
        if (Path(chosen) / "libtpu" / "libtpu.so").is_file():
            return Path(chosen).absolute()
    elif (found := importlib.util.find_spec("libtpu")) and found.origin:
        return Path(found.origin).parents[1]
    raise TargetError(
        "building for a TPU needs libtpu; run `pip install --no-deps --target DIR libtpu`, in the "
        f"release that your jax asks for, and set {LIBTPU_VARIABLE}=DIR"
    )


@cache
def _without_network() -> tuple[str, ...]:
    if shutil.which("unshare"):
        for prefix in ("unshare", "-n"), ("unshare", "-rn"):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return ()


def run_with_libtpu(
    arguments: Sequence[str], variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run Python with these arguments, where it can load libtpu and libtpu stays offline."""
    path = os.pathsep.join(filter(None, [str(libtpu_folder()), os.environ.get("PYTHONPATH")]))
    # No device is opened, so several compilers may run at once.
    own = {"PYTHONPATH": path, "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    environment = {**os.environ, **own, **(variables or {}), **_OFFLINE}
    command = [*_without_network(), sys.executable, "-P", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def _array(dtype: str, *shape: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape}


def _variant_calls(variant: Variant) -> dict[str, dict[str, Any]]:
    dtype, kv_dtype = DTYPES[variant.dtype], DTYPES[variant.kv_dtype]
    pages, kv_heads = -(-_SLOTS // variant.page), variant.kv_heads
    values = kv_heads, variant.value_dim
    separate = not variant.latent and not variant.fused
    caches = {
        "k_cache": _array(kv_dtype, pages, *variant.cache_shape),
        "v_cache": _array(kv_dtype, pages, variant.page, *values) if separate else None,
    }
    sizes: dict[object, int] = {"tokens": _TOKENS, "requests": _REQUESTS, "_": _FREE_DIM}
    inputs = {
        input.name: _array(
            _TYPES[input.type], *(d if isinstance(d, int) else sizes[d] for d in input.dims)
        )
        for input in variant.read_inputs
    }
    attention = {
        "q": _array(dtype, _TOKENS, variant.heads, variant.head_dim),
        "cu_q_lens": _array("int32", _REQUESTS + 1),
        "kv_lens": _array("int32", _REQUESTS),
        "block_table": _array("int32", _REQUESTS, -(-_CONTEXT // max(variant.page, 2))),
        "return_lse": True,
    }
    append = {
        "k": _array(dtype, _TOKENS, kv_heads, variant.head_dim),
        "v": None if variant.latent else _array(dtype, _TOKENS, *values),
        "slots": _array("int32", _TOKENS),
    }
    return {"attention": attention | caches | inputs, "append": append | caches}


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
    if architecture not in TOPOLOGIES:
        raise TargetError(
            f"the pallas target cannot build for `{architecture}`; use one of: "
            + ", ".join(TOPOLOGIES)
        )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.py").write_text(text, encoding="utf-8")
        job = {"topology": TOPOLOGIES[architecture], "calls": calls}
        (folder / "job.json").write_text(json.dumps(job))
        done = run_with_libtpu([str(Path(__file__).with_name("compiler_child.py")), name])
        if done.returncode:
            raise RuntimeError(f"libtpu did not compile for {architecture}:\n{done.stderr[-3000:]}")
        result = json.loads((folder / "result.json").read_text())
    if "limit" in result:
        raise TargetError(result["limit"])
    return tuple(Binary(**binary) for binary in result["binaries"])


def build(variant: Variant | None, architecture: str) -> tuple[Binary, ...]:
    """A binary's assembly is its compiled XLA program, and its shared bytes are its VMEM."""
    if variant is None:
        return compile_calls(source.shared_source(), _shared_calls(), architecture)
    return compile_calls(source.variant_source(variant), _variant_calls(variant), architecture)
