"""The end of a call's struct, where the copy engine finds the caches.

templates/cuda/hopper/host_maps.j2 is the same in C++.
"""

import struct
from functools import lru_cache

from attnc.dsl.ir import Variant
from attnc.targets.cuda.driver import Module
from attnc.targets.cuda.records import caches

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
# An address, and the strides of pages, slots and heads. Empty for the values of a latent variant.
CacheFields = tuple[int, ...]


class MapFields:
    def __init__(self, count: int, offset: int) -> None:
        """`offset` is that of `Call::mapped`."""
        self._flag = struct.Struct(f"i{-(offset + 4) % _MAP_ALIGNMENT}x")
        self.absent = self._flag.pack(0) + bytes(_MAP_BYTES * count)

    def holding(self, maps: list[bytes]) -> bytes:
        return self._flag.pack(1) + b"".join(maps) if all(maps) else self.absent


class TensorMaps(MapFields):
    def __init__(self, variant: Variant, box: int, module: Module, offset: int) -> None:
        super().__init__(len(caches(variant)), offset)
        self._variant, self._box, self._module = variant, box, module
        # A map holds only addresses and shapes, so it is good for whatever tensor has the same.
        self.of = lru_cache(maxsize=1024)(self._encode)

    def _encode(self, keys: CacheFields, values: CacheFields, pages: int, slots: int) -> bytes:
        """`slots` is a page's, past which a copy gives zeros. Unpaged it is 0."""
        variant, maps = self._variant, []
        size = variant.kv_dtype.bytes  # of a channel, while a map's elements have 2
        for cache, dim in (keys, variant.head_dim), (values, variant.value_dim):
            if cache:
                start, page, slot, head = cache
                strides = size * slot, size * head, size * (page if slots else slot)
                sizes = dim * size // 2, slots or pages, variant.kv_heads, pages if slots else 1
                maps.append(self._module.tensor_map(start, sizes, strides, (64, self._box, 1, 1)))
        return self.holding(maps)
