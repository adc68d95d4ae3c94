"""tpu-inference's kernel files, as an oracle."""

import importlib
import os
import sys
import types
from pathlib import Path

import pytest

KERNELS = "tpu_inference.kernels.ragged_paged_attention.v3"


def kernel_file(name, monkeypatch):
    """Imports one kernel file. The package's own start-up needs vLLM and probes for a TPU."""
    root = Path(os.environ.get("ATTNC_TPU_INFERENCE", ""))
    if not (root / "tpu_inference").is_dir():
        pytest.skip("needs tpu-inference's wheel in $ATTNC_TPU_INFERENCE, as `make test` has it")
    parts = KERNELS.split(".")
    for depth in range(1, len(parts) + 1):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    # The references do not use the tuned block sizes.
    tuned = types.SimpleNamespace(get_tuned_block_sizes=None)
    monkeypatch.setitem(sys.modules, f"{KERNELS}.tuned_block_sizes_hd64", tuned)
    return importlib.import_module(f"{KERNELS}.{name}")
