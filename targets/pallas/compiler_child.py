"""The process that loads libtpu. Each line from `compiler.py` names a folder with a job."""

import gc
import json
import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any

_VMEM = re.compile(r'"used_scoped_memory_configs":\[[^]]*?"size":"(\d+)"')


def _compile(function: Any, arguments: dict[str, Any], device: Any) -> str:
    import jax

    abstract: Any = jax.ShapeDtypeStruct
    sharding = jax.sharding.SingleDeviceSharding(device)
    arrays = {
        name: abstract(tuple(value["shape"]), value["dtype"], sharding=sharding)
        for name, value in arguments.items()
        if isinstance(value, dict)
    }
    # Pallas asks the mesh which TPU it lowers for.
    chip = jax.sharding.AbstractDevice(device.device_kind, device.num_cores, device.platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        if hasattr(function, "lower"):
            program = function.lower(**arguments | arrays)
        else:
            program = jax.jit(lambda given: function(**arguments | given)).lower(arrays)
    return str(program.compile().as_text())


def _run(folder: Path) -> dict[str, Any]:
    import jax
    from jax.experimental import topologies

    job = json.loads((folder / "job.json").read_text())
    path = str(folder / "kernels.py")
    module = runpy.run_path(path)
    if "ON_DEVICE" in module:
        module["_settings"].__globals__["SETTINGS"] = module["ON_DEVICE"]
    device = topologies.get_topology_desc(job["topology"], "tpu").devices[0]
    binaries = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            for name, arguments in job["calls"].items():
                text = _compile(module[name], arguments, device)
                vmem = max(map(int, _VMEM.findall(text)), default=0)
                binaries.append({"kernel": name, "shared_bytes": vmem, "assembly": text})
    except module.get("LimitError", ()) as error:
        return {"limit": str(error)}
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = "shard the heads over more devices, or use a narrower dtype"
        return {"limit": f"the kernel does not fit the device ({str(error)[:300]}); {remedy}"}
    own = [str(warning.message) for warning in caught if warning.filename == path]
    return {"binaries": binaries, "warnings": own}


def main() -> None:
    import jax

    # Recording where each operation came from takes a good part of a build's time.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Tracing makes many objects and few cycles.
    gc.set_threshold(100_000)
    # Whatever a library prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(_run(Path(json.loads(line)))), file=replies, flush=True)


if __name__ == "__main__":
    main()
