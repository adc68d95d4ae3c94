"""Records the attention calls that reach an op, to prove that an engine used it."""

import sys
from dataclasses import dataclass

from attnc import Op
from attnc.call.op import dense_series


@dataclass(frozen=True)
class Call:
    op: Op
    q_lens: list[int]
    kv_lens: list[int]
    k_cache: object
    keywords: dict


def tables(monkeypatch):
    """A list that grows by the `block_table`, or None, of each plan."""
    found, plan = [], Op.plan

    def recorded(op, *lengths, **keywords):
        found.append(keywords.get("block_table"))
        return plan(op, *lengths, **keywords)

    monkeypatch.setattr(Op, "plan", recorded)
    return found


def watch(monkeypatch):
    """A list that grows by one with each call."""
    calls, attend, dense = [], Op.__call__, Op.dense

    def recorded(op, q, k_cache, v_cache, cu_q_lens, kv_lens, *rest, **keywords):
        calls.append(Call(op, cu_q_lens.diff().tolist(), kv_lens.tolist(), k_cache, keywords))
        return attend(op, q, k_cache, v_cache, cu_q_lens, kv_lens, *rest, **keywords)

    def recorded_dense(op, q, k, v, **keywords):
        calls.append(Call(op, [q.shape[2]] * len(q), [k.shape[2]] * len(q), k, keywords))
        return dense(op, q, k, v, **keywords)

    def recorded_series(op, q, k, v, /, **inputs):
        series = dense_series(op, q, k, v, **inputs)

        def attend(q, k, v):
            calls.append(Call(op, [q.shape[2]] * len(q), [k.shape[2]] * len(q), k, inputs))
            return series.attend(q, k, v)

        return series and series._replace(attend=attend)

    if layers := sys.modules.get("attnc.integrations.transformers.attention"):
        monkeypatch.setattr(layers, "dense_series", recorded_series)
    monkeypatch.setattr(Op, "__call__", recorded)
    monkeypatch.setattr(Op, "dense", recorded_dense)
    return calls
