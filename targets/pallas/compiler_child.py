"""The process that loads libtpu. `compiler.py` starts it, on a folder that holds its job."""

import json
import re
import runpy
import sys
from pathlib import Path
from typing import Any

_VMEM = re.compile(r'"used_scoped_memory_configs":\[[^]]*?"size":"(\d+)"')


def _compile(function: Any, arguments: dict[str, Any], sharding: Any) -> str:
    import jax

    abstract: Any = jax.ShapeDtypeStruct
    arrays = {
        name: abstract(tuple(value["shape"]), value["dtype"], sharding=sharding)
        for name, value in arguments.items()
        if isinstance(value, dict)
    }
    if hasattr(function, "lower"):
        lowered = function.lower(**arguments | arrays)
    else:
        lowered = jax.jit(lambda given: function(**arguments | given)).lower(arrays)
    return str(lowered.compile().as_text())


def main(folder: Path) -> None:
    import jax
    from jax.experimental import topologies

    job = json.loads((folder / "job.json").read_text())
    module = runpy.run_path(str(folder / "kernels.py"))
    if "attention" in module:
        module["attention"].__globals__["SETTINGS"] = module["ON_DEVICE"]
    device = topologies.get_topology_desc(job["topology"], "tpu").devices[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    binaries: list[dict[str, Any]] = []
    result: dict[str, Any] = {"binaries": binaries}
    try:
        for name, arguments in job["calls"].items():
            text = _compile(module[name], arguments, sharding)
            vmem = max(map(int, _VMEM.findall(text)), default=0)
            binaries.append({"kernel": name, "shared_bytes": vmem, "assembly": text})
    except module.get("LimitError", ()) as error:
        result = {"limit": str(error)}
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = "shard the heads over more devices, or use a narrower dtype"
        result = {"limit": f"the kernel does not fit the device ({str(error)[:300]}); {remedy}"}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
