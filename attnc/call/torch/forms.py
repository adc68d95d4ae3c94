"""The forms of an op's last calls on torch tensors, so that a like call is not checked again.

A form is which tensors a call has, and their shapes, strides, types and device. A step's layers
share one. It holds no address and no tensor.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

Known = TypeVar("Known")
# q, k_cache, v_cache, cu_q_lens, kv_lens, block_table, kv_starts, key_range, out
Arguments = tuple[Any, ...]
# Whether a call's arguments fit, and what is known of them if so.
_Form = tuple[Callable[[Arguments], bool], Known]

# Each that does not fit costs a call a little time, and an earlier step's seldom come again.
_MOST_FORMS = 4


class Forms(Generic[Known]):
    def __init__(self, cache_alignments: Sequence[int]) -> None:
        """A cache whose address is no multiple of its alignment fits no form."""
        self._alignments = [(at, n) for at, n in enumerate(cache_alignments, 1) if n > 1]
        # Newest first. A tuple is replaced whole, so threads may share it.
        self._forms: dict[tuple[object, ...], tuple[_Form[Known], ...]] = {}

    def find(self, arguments: Arguments, tables: Mapping[str, Any]) -> Known | None:
        roles = _absent(arguments)
        if tables:
            roles, arguments = (*roles, *tables), (*arguments, *tables.values())
        for fits, known in self._forms.get(roles, ()):
            if fits(arguments):
                for at, alignment in self._alignments:
                    if arguments[at].data_ptr() % alignment:
                        return None
                return known
        return None

    def add(self, arguments: Arguments, tables: Mapping[str, Any], known: Known) -> None:
        """Of a call on torch tensors that has passed every check."""
        roles, arguments = (*_absent(arguments), *tables), (*arguments, *tables.values())
        if fits := _like(arguments):
            self._forms[roles] = ((fits, known), *self._forms.get(roles, ()))[:_MOST_FORMS]


def of_any_length(q: Any, k: Any, v: Any) -> Callable[[Arguments], bool] | None:
    """A test for like dense calls. Of `k` and `v` it leaves out the length and outer strides."""
    return _like((q, k, v), (k, v)) if k is not q is not v else None


def _absent(arguments: Arguments) -> tuple[object, ...]:
    _, _, v_cache, _, _, block_table, kv_starts, key_range, out = arguments
    return v_cache is None, block_table is None, kv_starts is None, key_range is None, out is None


def _like(arguments: Arguments, growing: Arguments = ()) -> Callable[[Arguments], bool] | None:
    """A test that other arguments would pass the checks that these did."""
    import torch
    from torch.autograd import forward_ad

    # It compares all of a call's tensors in the time that Python takes to ask about one. It is no
    # public class of torch's, so where it is gone, every call is checked in full.
    guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is None:
        return None
    # A guard refuses a tensor that comes twice, so it is shown each one's first place alone.
    firsts: dict[int, int] = {}
    repeats = []
    for at, value in enumerate(arguments):
        if value is not None and (first := firsts.setdefault(id(value), at)) != at:
            repeats.append((at, first))
    # With one place, `itemgetter` gives no tuple. That tensor is `q`.
    places = firsts.values() if len(firsts) > 1 else [slice(1)]
    pick: Callable[[Arguments], Any] = itemgetter(*places)
    sizes: Any = None
    strides: Any = None
    if growing:
        sizes = [[*tensor.shape] for tensor in pick(arguments)]
        strides = [[*tensor.stride()] for tensor in pick(arguments)]
        for at, tensor in enumerate(pick(arguments)):
            if any(tensor is each for each in growing):
                sizes[at][2], strides[at][:3] = None, [None] * 3
    same = guards(*pick(arguments), dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    has_gradients = any(tensor.requires_grad for tensor in pick(arguments))

    def fits(others: Arguments) -> bool:
        tensors = pick(others)
        try:
            # A guard asks for strides, and a nested tensor's refusal would abort the process.
            for tensor in tensors:
                if tensor.is_nested:
                    return False
            if not same(*tensors):
                return False
        except AttributeError:  # not a tensor
            return False
        for at, first in repeats:
            if others[at] is not others[first]:
                return False
        # No guard sees a tangent, so calls are checked in full while a tensor may have one.
        return forward_ad._current_level < 0 and not (has_gradients and torch.is_grad_enabled())

    return fits
