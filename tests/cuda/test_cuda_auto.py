"""Which of CUDA and Triton `auto` takes on an NVIDIA GPU."""

import pytest
import torch

from attnc import TargetError, dispatch, dsl
from attnc.specs import bundled
from attnc.targets.cuda import TARGET, compiler

GPU = torch.device("cuda", 0)


def choice(name, **overrides):
    return dispatch.fastest(GPU, dsl.parse_file(bundled()[name]).variant(name, overrides)).name


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda on: (9, 0))
    monkeypatch.delenv("ATTNC_CUDA_PATH", raising=False)


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        *((name, {}, "cuda") for name in ("llama3", "llama4_chunk", "gemma2_local", "streaming")),
        *(
            (name, {}, "cuda")
            for name in ("gpt_oss_full", "deepseek_v3_mla", "deepseek_v32_sparse")
        ),
        ("gpt_oss_local", {}, "triton"),
        ("gpt_oss_local", {"span": 4096}, "cuda"),
        ("deepseek_v3_mla", {"heads": 16}, "triton"),
        ("llama3", {"kv_dtype": "fp8_e4m3"}, "triton"),
        ("llama3", {"dtype": "f32"}, "triton"),
        ("block_sparse", {}, "triton"),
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
    assert choice("gpt_oss_local") == "cuda"
    monkeypatch.setattr(compiler, "version", missing)
    assert choice("llama3") == "triton"
