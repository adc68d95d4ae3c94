"""The summaries of a call's tables. templates/cuda/work/host_summaries.j2 is the same in C++."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from attnc.codegen.ir.python_forms import on_host
from attnc.codegen.mask.summaries import JOB_WORDS, MOST_JOBS
from attnc.codegen.program import Program
from attnc.dsl.errors import InputError

if TYPE_CHECKING:
    from attnc.targets.cuda.driver import Kernel, Module


class Summaries:
    def __init__(
        self, program: Program, prefix: str, module: Module, places: Mapping[str, int], threads: int
    ) -> None:
        """`places` are those of the arguments' fields, which the summaries' addresses follow."""
        name = f"{prefix}_summarise_kernel"
        self._kernel, self._first = module.kernel(name, threads), len(places)
        self._threads = threads
        self._tables = ", ".join(f"`{each.table.name}`" for each in program.summaries)
        counting = [each.jobs for each in program.summaries]
        self._jobs = [(on_host(f), {name: places[name] for name in f.names}) for f in counting]

    def launches(
        self, values: list[Any], like: torch.Tensor, held: list[Any]
    ) -> tuple[tuple[Kernel, int], ...]:
        """Gives them memory, which `held` keeps, and puts its addresses among the `values`."""
        jobs = [
            count(**{name: values[at] for name, at in its.items()}) for count, its in self._jobs
        ]
        if (total := sum(jobs)) > MOST_JOBS:
            raise InputError(f"{self._tables}: expected fewer than 2**34 entries in all")
        held.append(like.new_empty(total * JOB_WORDS, dtype=torch.int32))
        address = held[-1].data_ptr()
        for place, count in enumerate(jobs, self._first):
            values[place], address = address, address + 4 * JOB_WORDS * count
        return ((self._kernel, -(-32 * total // self._threads)),) if total else ()
