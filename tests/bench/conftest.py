import json

import pytest

TINY = {
    "variants": {
        "plain": {"q_heads": 4, "kv_heads": 2, "dim": 16, "page": 4},
        "local": {"q_heads": 4, "kv_heads": 2, "dim": 16, "page": 4, "window": 6, "sink": True},
        "capped": {"q_heads": 2, "kv_heads": 2, "dim": 16, "page": 4, "softcap": 1.5},
        "chunked": {"q_heads": 4, "kv_heads": 2, "dim": 16, "page": 4, "chunk": 8},
        "kept": {"q_heads": 4, "kv_heads": 2, "dim": 16, "page": 4, "window": 6, "keep_first": 2},
        "latent": {"q_heads": 2, "kv_heads": 1, "dim": 576, "v_dim": 512, "page": 64},
        "sparse": {"q_heads": 2, "kv_heads": 1, "dim": 576, "v_dim": 512, "page": 64, "topk": 12},
    },
    "batches": {
        "decode": [[3, 1, 9, 70]],
        "draft": [[2, 5, 18, 30]],
        "mixed": [[2, 1, 5, 30], [1, 11, 21, 21]],
    },
}
TINY["cases"] = {variant: list(TINY["batches"]) for variant in TINY["variants"]}


@pytest.fixture
def workloads(tmp_path):
    path = tmp_path / "workloads.json"
    path.write_text(json.dumps(TINY))
    return path


@pytest.fixture
def tiny(workloads):
    from attnc.bench.suite import load_suite

    return {case.name: case for case in load_suite(workloads).cases}
