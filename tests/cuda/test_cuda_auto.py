"""Which of CUDA and Triton `auto` takes on an NVIDIA GPU."""

import pytest
import torch

from attnc import TargetError, dsl
from attnc.call import dispatch
from attnc.specs import bundled_blocks
from attnc.targets.cuda import TARGET, compiler

GPU = torch.device("cuda", 0)


def choice(name, **overrides):
    variant = dsl.parse_file(bundled_blocks()[name]).variant(name, overrides)
    return dispatch.fastest(GPU, variant).name


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda on: (9, 0))
    monkeypatch.delenv("ATTNC_CUDA_PATH", raising=False)


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        *((name, {}, "cuda") for name in ("llama3", "gpt_oss_local", "block_sparse")),
        *((name, {}, "cuda") for name in ("deepseek_v3_mla", "deepseek_v32_index")),
        ("llama3", {"kv_dtype": "fp8_e4m3"}, "cuda"),
        ("llama3", {"kv_dtype": "f32"}, "triton"),
        ("llama3", {"dtype": "f32"}, "triton"),
        ("llama3", {"head_dim": 576}, "triton"),
        ("deepseek_v32_index", {"dtype": "f32"}, "triton"),
    ],
)
def test_on_hopper_it_depends_on_the_variant(name, overrides, expected):
    assert choice(name, **overrides) == expected


def test_an_a100_takes_triton(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda on: (8, 0))
    assert TARGET.architecture(GPU) == "sm_80" and choice("llama3") == "triton"


def test_it_takes_the_one_that_is_installed(monkeypatch):
    def missing():
        raise TargetError("install it")

    monkeypatch.setattr(dispatch, "find_spec", lambda name: None)
    assert choice("llama3", dtype="f32") == "cuda"
    monkeypatch.setattr(compiler, "version", missing)
    assert choice("llama3") == "triton"
