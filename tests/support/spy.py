"""Records the attention calls that reach an op, to prove that an engine used it."""

from dataclasses import dataclass

from attnc import Op


@dataclass(frozen=True)
class Call:
    op: Op
    q_lens: list[int]
    kv_lens: list[int]
    k_cache: object
    keywords: dict


def watch(monkeypatch):
    """A list that grows by one with each call."""
    calls, attend = [], Op.__call__

    def recorded(op, q, k_cache, v_cache, cu_q_lens, kv_lens, *rest, **keywords):
        calls.append(Call(op, cu_q_lens.diff().tolist(), kv_lens.tolist(), k_cache, keywords))
        return attend(op, q, k_cache, v_cache, cu_q_lens, kv_lens, *rest, **keywords)

    monkeypatch.setattr(Op, "__call__", recorded)
    return calls
