import itertools

import pytest
import torch

from attnc.dsl import parse_file, reference
from attnc.specs import bundled

PAGE = 4


@pytest.fixture
def attend():
    """Runs the reference on dense requests, as one ragged batch over shuffled pages.

    A request is (q, k, v), each [heads, length, dim]; the result is [tokens, heads, dim].
    """

    def run(name, requests, inputs=None, **overrides):
        queries, keys, values = (
            [x.transpose(0, 1) for x in part] for part in zip(*requests, strict=True)
        )
        (_, heads, dim), kv_heads = queries[0].shape, keys[0].shape[1]
        shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "page": PAGE}
        variant = parse_file(bundled()[name]).variant(name, {**shape, **overrides})

        width = max(map(len, keys)) // PAGE + 1
        table = torch.randperm(len(requests) * width).view(-1, width).int()
        caches = torch.full((2, table.numel(), PAGE, kv_heads, dim), torch.nan, dtype=keys[0].dtype)
        for pages, k, v in zip(table, keys, values, strict=True):
            positions = torch.arange(len(k))
            caches[:, pages[positions // PAGE], positions % PAGE] = torch.stack([k, v])
        edges = torch.tensor([0, *itertools.accumulate(map(len, queries))]).int()
        lengths = torch.tensor([len(k) for k in keys]).int()
        q = torch.cat(queries)
        return reference.attention(variant, q, *caches, edges, lengths, table, inputs=inputs)[0]

    return run
