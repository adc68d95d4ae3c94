"""The vLLM backend, under vLLM's official wheel.

vLLM rewrites parts of torch as it is imported, so the checks in under_vllm/ run in a child process.
"""

import sys
from enum import Enum
from types import ModuleType, SimpleNamespace

import pytest

from attnc.integrations.vllm import register
from support import engines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_checks(marks, tmp_path, **variables):
    engines.run_checks("vllm", marks, tmp_path, VLLM_ENABLE_V1_MULTIPROCESSING="0", **variables)


def test_the_checks_under_vllm_pass(tmp_path):
    run_checks("not exhaustive", tmp_path)


@pytest.mark.exhaustive
@pytest.mark.network
def test_the_slow_checks_under_vllm_pass(tmp_path):
    from huggingface_hub import snapshot_download

    engines.wheel("vllm")
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    run_checks("exhaustive", tmp_path, SMOLLM2=model)


@pytest.mark.parametrize("has_registry", [True, False])
def test_the_plugin_does_not_stop_an_older_vllm(has_registry, monkeypatch, caplog):
    backends = ModuleType("vllm.v1.attention.backends")
    if has_registry:
        backends.registry = SimpleNamespace(AttentionBackendEnum=Enum("Backends", ["CUSTOM"]))
    for name in ("vllm", "vllm.v1", "vllm.v1.attention", backends.__name__):
        monkeypatch.setitem(sys.modules, name, backends)
    assert register() is None
    assert "needs vLLM 0.35" in caplog.text
