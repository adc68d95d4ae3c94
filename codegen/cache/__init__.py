"""A variant's cache formats, lowered to where elements lie and to functions of their values.

A target loads and stores elements, as widely as it can. All that a format means is here.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from attnc.codegen.cache import elements, writing
from attnc.codegen.cache.accesses import Access
from attnc.codegen.cache.reading import Channels, Reader, part_of
from attnc.codegen.ir.statements import Function
from attnc.dsl.elements import Element
from attnc.dsl.ir import DType, Format, Variant


class Cache:
    def __init__(self, format: Format, stem: str, dtype: DType) -> None:
        self.format, self.stem = format, stem
        self.title = {"k": "Keys", "v": "Values", "kv": "Rows"}[stem]  # to name a struct
        self.reader = Reader(format, stem, dtype)

    @cached_property
    def stores(self) -> tuple[writing.Store, ...]:
        return writing.stores(self.format, self.stem)

    @property
    def summary(self) -> str:
        """For a manual."""
        planes: dict[int, list[str]] = {}
        for part in self.format.parts:
            planes.setdefault(part.plane, []).append(f"{part.name} {part.element}[{part.count}]")
        if not self.format.is_planar:
            return f"A row is {', then '.join(planes[0])}."
        shares = (f"each row's {' and '.join(parts)}" for parts in planes.values())
        return f"A page is one run of bytes: {', then '.join(shares)}."


class Formats:
    """By "k" and "v". Where keys and values are stored alike, they share one `Cache`."""

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        keys, values = variant.formats["k"], variant.v_format
        is_shared = values is None or (keys.name, keys.dim) == (values.name, values.dim)
        self.k = Cache(keys, "kv" if values and is_shared else "k", variant.dtype)
        self.v = self.k if values is None or is_shared else Cache(values, "v", variant.dtype)

    def __getitem__(self, name: str) -> Cache:
        return {"k": self.k, "v": self.v}[name]

    @property
    def distinct(self) -> tuple[Cache, ...]:
        return (self.k,) if self.k is self.v else (self.k, self.v)

    def factor(self, name: str) -> Channels | None:
        """A row's, if a kernel may leave it to the scores ("k") or to the weights ("v").

        Weights in f16 have too little range to carry one. A latent row serves as both.
        """
        carried = self._variant.dtype is not DType.F16 or self._variant.is_indexer
        is_free = carried or (name == "k" and not self._variant.latent)
        return self[name].reader.factor if is_free else None

    def accesses(self, read: Iterable[Channels]) -> Iterator[Access]:
        """Those of `append`, and of reading these."""
        for store in (store for cache in self.distinct for store in cache.stores):
            yield from (*store.new, *store.stored, *(each.access for each in store.reductions))
        yield from (access for each in read for access in each.accesses)

    def functions(self, read: Iterable[Channels], native: Iterable[Element] = ()) -> list[Function]:
        """Those of `append`, and of reading these. The target itself widens `native` types."""
        stores = [store for cache in self.distinct for store in cache.stores]
        read = list(read)
        own = set(native)

        def found() -> Iterator[Function]:
            types = [part_of(x).element for each in read for x in each.accesses]
            types = [each for each in types if each not in own]
            types += (part_of(x).element for store in stores for x in store.stored)
            yield from map(elements.widening, dict.fromkeys(types))
            yield from (each.function for each in read if not each.alone)
            yield from (function for store in stores for function in store.functions)

        return list({each.name: each for each in found()}.values())


formats_of = lru_cache(maxsize=64)(Formats)
