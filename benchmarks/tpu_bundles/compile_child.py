"""The process that loads libtpu. It compiles one side for v6e, and notes its kernels' scalars."""

import importlib
import json
import os
import runpy
import sys
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental import topologies

_PACKAGE = "tpu_inference.kernels.ragged_paged_attention.v3"

Arrays = dict[str, Any]


def _ours(folder: Path) -> Callable[[Arrays], Any]:
    module = runpy.run_path(str(folder / "kernels.py"))
    attention = module["attention"]
    attention.__globals__["SETTINGS"] = module["ON_DEVICE"]
    return lambda a: attention(a["q"], a["cache"], None, a["cu_q_lens"], a["kv_lens"], a["table"])


def _theirs(job: dict[str, Any]) -> Callable[[Arrays], Any]:
    # The package's own start-up needs vLLM and probes for a TPU, so only the kernel is imported.
    parts = _PACKAGE.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        package = sys.modules[name] = types.ModuleType(name)
        package.__path__ = [str(Path(os.environ["ATTNC_TPU_INFERENCE"], *parts[:depth]))]
    kernel: Any = importlib.import_module(f"{_PACKAGE}.kernel")
    kernel.get_tpu_version = lambda: 6
    options = {name: tuple(x) if isinstance(x, list) else x for name, x in job["options"].items()}

    def call(a: Arrays) -> Any:
        lengths = a["kv_lens"], a["table"].reshape(-1), a["cu_q_lens"], a["distribution"]
        return kernel.ragged_paged_attention(
            a["q"], a["k"], a["v"], a["cache"], *lengths, **options
        )

    return call


def _scalars(call: Callable[[Arrays], Any], job: dict[str, Any]) -> list[dict[str, Any]]:
    """For each batch, each kernel's leading operands: the code around the kernels runs here."""
    noted: list[dict[str, Any]] = []

    def note(name: str, *arrays: Any) -> None:
        noted[-1][name] = [np.ravel(x).view(np.int32).tolist() for x in arrays]

    def stand_in(_: Any, *, name: str, grid_spec: Any, out_shape: Any, **options: Any) -> Any:
        def launch(*operands: Any) -> Any:
            grid = [size for size in grid_spec.grid if not isinstance(size, int)]
            scalars = jax.tree.leaves(operands[: grid_spec.num_scalar_prefetch])
            jax.debug.callback(partial(note, name), *grid, *scalars)
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), out_shape)

        return launch

    @jax.jit
    def run(given: Arrays) -> None:
        call({name: jnp.zeros(*like) for name, like in job["arrays"].items()} | given)

    with (
        mock.patch.object(pl, "pallas_call", stand_in),
        mock.patch("jax.experimental.pallas.tpu.with_memory_space_constraint", lambda x, _: x),
    ):
        for batch in job["batches"]:
            noted.append({})
            run({name: np.array(values, np.int32) for name, values in batch.items()})
            jax.effects_barrier()
    return noted


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    call = _ours(folder) if job["side"] == "ours" else _theirs(job)
    device: Any = topologies.get_topology_desc("v6e:2x2", "tpu").devices[0]
    abstract: Any = partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    arrays = {name: abstract(*like) for name, like in job["arrays"].items()}
    # Pallas asks the mesh which TPU it lowers for.
    chip = jax.sharding.AbstractDevice(device.device_kind, device.num_cores, device.platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        jax.jit(call).lower(arrays).compile()
    (folder / "scalars.json").write_text(json.dumps(_scalars(call, job)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
