"""Runs the manual's recipes in gloo processes on loopback, which save their results in a folder."""

import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from attnc.parallel import HeadShard, gather_heads, merge_contexts, split_context
from support import recipes
from support.calls import NAN, SINK, Kit
from support.gradients import differentiate, flat

WORLDS = 2, 4


def whole_call(target, dtype, paged=True):
    """Windows that cross ranks, a request that only rank 0 holds, one with no keys, and padding."""
    kit = Kit(target, torch.device("cpu"))
    op = kit.op(SINK, heads=4, kv_heads=2, head_dim=32, dtype=dtype, mask="window(40)")
    return kit.call(
        op, [9, 1, 3, 1], [70, 50, 3, 0], padding=1, paged=paged, sinks=kit.normal(4) + 2
    )


def by_heads(call, group):
    k, v = call.k.flatten(0, 1), call.v.flatten(0, 1)
    made = recipes.run(
        "parallel.md",
        "By heads",
        allocate=lambda shape: call.k.new_full((len(call.k), *shape), NAN),
        k=k,
        v=v,
        slots=torch.arange(len(k)),
        block_table=call.table,
        **shared_names(call, group),
    )
    shard = made["shard"]
    local = call.q[:, shard.heads], made["k_cache"], made["v_cache"], *made["batch"]
    _, lse = shard.op(*local, return_lse=True, **shard.keywords(**call.keywords))
    as_dense = made["part"].transpose(0, 1)[None]
    assert torch.equal(gather_heads(as_dense, group)[0].transpose(0, 1), made["out"])
    return made["out"], gather_heads(lse, group)


def by_keys(call, group):
    def fill_cache(key_range):
        """The pages of other ranks are NaN, and are not in the table."""
        first_key = torch.arange(call.table.shape[1]) * call.op.variant.page
        own = (key_range[:, :1] <= first_key) & (first_key < key_range[:, 1:])
        table, caches = call.table.where(own, -1), [call.k.clone(), call.v.clone()]
        for cache in caches:
            cache[call.table[~own].long()] = NAN
        return *caches, table

    made = recipes.run("parallel.md", "By keys", fill_cache=fill_cache, **shared_names(call, group))
    return made["out"], made["lse"]


def trained(call, split):
    """The ranks' average gradients, each rank having the whole call's loss."""
    rank, world = dist.get_rank(), dist.get_world_size()
    lengths = call.cu_q_lens, call.kv_lens

    def by_heads(q, k, v, **keywords):
        shard = HeadShard(call.op, rank, world)
        local = q[:, shard.heads], k[:, shard.kv_heads], v[:, shard.kv_heads]
        return tuple(map(gather_heads, shard.op(*local, *lengths, **shard.keywords(**keywords))))

    def by_keys(q, k, v, **keywords):
        key_range = split_context(call.kv_lens, rank, world, 16)
        return merge_contexts(*call.op(q, k, v, *lengths, key_range=key_range, **keywords))

    run = {"heads": by_heads, "keys": by_keys}[split]
    found = flat(differentiate(run, call.op.variant, call.arguments[:3], call.keywords)[0])
    for each in found:
        dist.all_reduce(each)
    return tuple(each / world for each in found)


def shared_names(call, group):
    lengths = {"cu_q_lens": call.cu_q_lens, "kv_lens": call.kv_lens}
    return {"op": call.op, "q": call.q, "group": group, **lengths, **call.keywords}


def run_rank(folder, rank, world, call):
    store = dist.FileStore(str(folder / f"store{world}"), world)
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    pair, _ = dist.new_subgroups(2)
    results = {
        (split.__name__, name): split(call, group)
        for split in (by_heads, by_keys)
        for name, group in (("all", None), ("pairs", pair))
    }
    torch.save(results, folder / f"{rank} of {world}.pt")
    unpaged = whole_call("reference", "f32", paged=False)
    found = [trained(unpaged, split) for split in ("heads", "keys")]
    torch.save(found, folder / f"gradients {rank} of {world}.pt")
    dist.barrier()
    dist.destroy_process_group()


def main(folder, target, dtype):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    call = whole_call(target, dtype)
    # Forked, so that torch is imported once.
    fork = multiprocessing.get_context("fork")
    for world in WORLDS:
        ranks = [
            fork.Process(target=run_rank, args=(Path(folder), rank, world, call), daemon=True)
            for rank in range(world)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
