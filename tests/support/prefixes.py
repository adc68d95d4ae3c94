"""Calls whose tables start with the same pages, and what a plan of the CUDA target made of them."""

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.program import lower


def shared_call(kit, op, requests, **options):
    """A request is `(q_len, own keys, *path)`, and a step of a path is `(name, keys)`.

    Requests whose paths start alike get the same pages there, as far as those are whole.
    """
    page, firsts = op.variant.page, {}
    lengths = [own + sum(keys for _, keys in path) for _, own, *path in requests]
    # By request, the earlier one whose first pages it has, and how many.
    lent = [(r, 0) for r in range(len(requests))]
    for r, (_, _, *path) in enumerate(requests):
        for depth in range(1, len(path) + 1):
            if (first := firsts.setdefault(tuple(path[:depth]), r)) != r:
                lent[r] = first, sum(keys for _, keys in path[:depth]) // page
    own = [length - count * page for length, (_, count) in zip(lengths, lent, strict=True)]
    call = kit.call(op, [q_len for q_len, *_ in requests], own, **options)
    table = call.table.new_full((len(requests), -(-max(lengths) // page) + 1), -1)
    for r, (first, count) in enumerate(lent):
        pages = call.table[r, : -(-own[r] // page)]
        table[r, :count], table[r, count : count + len(pages)] = table[first, :count], pages
    return call.but(table=table, kv_lens=kit.ints(lengths))


def shared_plan(call, **keywords):
    names = "key_range", *(each.name for each in call.op.variant.declared_inputs)
    given = {name: value for name, value in call.keywords.items() if name in names}
    return call.plan(block_table=call.table, **given | keywords)


def segments_of(plan):
    """Each one's `(start, stop, tokens)`, from the structs of templates/cuda/work/prefixes.j2."""
    if not plan.work.room.shares:
        return []
    work = lower(plan.maker.variant).work
    words = plan.work.memory[on_host(work.layout)(requests=plan.requests)[-1] :]
    segments = words[4 + plan.requests * (8 + 2 * work.sharing.levels) :][: 8 * int(words[0])]
    return sorted(map(tuple, segments.view(-1, 8)[:, [1, 2, 4]].tolist()))
