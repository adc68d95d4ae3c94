"""The sparse benchmark, at small sizes and with no stopwatch."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch

import attnc
from attnc.bench.timing import Timing

sparse = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "benchmarks/sparse.py"))
CPU = torch.device("cpu")


def test_the_rival_picks_what_the_indexer_does():
    torch.manual_seed(0)
    op = attnc.load("deepseek_v32_index", top=8, dtype="f32")
    q, cache, batch = sparse.paged(op, sparse.Shape(2, 3, 64), CPU)
    q, cache, weight = q.float(), cache.float(), torch.randn(6, 64)
    keys = cache[batch[2].long()].flatten(1, 3)
    theirs = sparse.plain_index(
        q.view(2, 3, 64, 128), keys, weight.view(2, 3, 64), torch.arange(61, 64), 8
    )
    assert (
        theirs.flatten(0, 1).sort().values.tolist() == op(q, cache, *batch, weight=weight).tolist()
    )


def test_every_shape_gets_a_line():
    times = iter([10, 25, 10, 5, 7])
    shapes = sparse.Shape(2, 1, 70), sparse.Shape(1, 300, 330)

    def timer(launch):
        return Timing(next(times), launch())

    lines = sparse.report(CPU, timer, sparse.plain_index, shapes, shapes[:1], top=8)
    assert [line.split()[-1] for line in lines] == ["2.50x", "0.50x", "us"]
