"""What attention and an indexer have in common: kernels for each device, and `append`."""

from typing import Any, Self

from attnc import targets
from attnc.call import dispatch
from attnc.call.adapt import arrays_of
from attnc.call.arrays import Arrays
from attnc.call.checks import Checks
from attnc.call.metadata import check_slots
from attnc.call.tracing import spec_key, target_key
from attnc.call.wording import flag
from attnc.dsl.ir import Variant
from attnc.targets.base import Target


class Entry:
    """All but its variant and its target is a cache, so a copy may share it or start afresh."""

    def __init__(self, variant: Variant, target: str | Target) -> None:
        self.variant, self.named = variant, dispatch.named(target)
        self.identity = spec_key(variant), target_key(target)
        self.checks = Checks(variant)
        self._kernels: dict[Arrays, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        is_named = self.named is None or targets.is_listed(self.named)
        return type(self), (self.variant, self.identity[1] if is_named else self.named)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        kind = "Indexer" if self.variant.is_indexer else "Op"
        target = self.named.name if self.named else dispatch.AUTO
        return f"<attnc.{kind} {self.variant.name} on {target}>"

    def kernels(self, arrays: Arrays) -> Any:
        if arrays not in self._kernels:
            self._kernels.setdefault(arrays, arrays.kernels(self.named, self.variant))
        return self._kernels[arrays]

    def append(
        self,
        k: Any,
        v: Any,
        k_cache: Any,
        v_cache: Any,
        slots: Any,
        k_scale: Any = None,
        v_scale: Any = None,
        check: bool = False,
    ) -> tuple[Any, Any]:
        checks, arrays = self.checks, arrays_of("k", k)
        count = checks.new_tokens(k, v, slots, arrays)
        checks.caches(k_cache, v_cache, True, arrays)
        arrays.replaceable(k_cache, v_cache)
        if k_scale is not None:
            k_scale = checks.number("k_scale", k_scale, arrays)
        if v_scale is not None:
            v_scale = checks.number("v_scale", v_scale, arrays)
        if check is not False:
            flag("check", check)
            check_slots(arrays.read("slots", slots), k_cache.shape[0] * self.variant.page)
        kernels = self.kernels(arrays)
        if count:
            k_cache, v_cache = kernels.append(k, v, k_cache, v_cache, slots, k_scale, v_scale)
        return k_cache, v_cache
