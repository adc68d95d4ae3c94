"""Counting the bundles that a compiled TPU kernel issues, from libtpu's listing of them.

An attention kernel's branches depend only on its prefetched scalars. So executing the scalar
instructions, and passing over the vector ones, follows the very path that a device would take.
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

# A branch is taken after this many more bundles.
_DELAY_SLOTS = 4
_GRANULE_BYTES = 32
# Operands and allocations get made-up addresses, this far apart.
_SPACING = 1 << 18
_WORD = (1 << 32) - 1
# Registers are already allocated, so these move nothing.
_RENAMINGS = ("sphi", "int_to_ptr")

_BUNDLE = re.compile(r"\s*(?:0x[0-9a-f]+|0)\s*(?:[A-Z]{2})?\s*:\s*>*\s*\{(.*)")
_REGION = re.compile(r"Start(?:/End empty)? region (\d+)")
_COMMENT = re.compile(r"/\*.*?\*/")
_INSTRUCTION = re.compile(r"%(?:[a-z]+\d+_(\w+)|\w+) = (\S+)(.*)")
_GUARD = re.compile(r"\((!?)%p\d+_(p\d+)(?:, [^)]*)?\)")
_OPERAND = re.compile(r"(?<=_)[sp]\d+\b|#allocation\d+|(?<=\$)0x[0-9a-f]+|(?<![\w$:])-?\d+\b")


def _signed(x: int) -> int:
    return x - (x >> 31 << 32)


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "smov": lambda base, offset=0: base + offset,
    "scalar_lea": lambda base, offset, *_: base + offset,
    "sadd": operator.add,
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: a * b >> 32,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "smin": min,
    "sshll": lambda a, b: a << min(b, 32),
    "sshrl": operator.rshift,
    "sshra": lambda a, b: _signed(a) >> b,
    "scalar_select": lambda p, a, b: a if p else b,
    "pneg": operator.not_,
    "por": operator.or_,
    "pnand": lambda a, b: not (a and b),
}


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    result: str | None  # a register
    guard: tuple[str, bool] | None  # a predicate register, and the value that enables this
    operands: tuple[str, ...]
    text: str


@dataclass
class Count:
    bundles: int = 0
    fetched_bytes: int = 0  # from HBM to VMEM
    opcodes: Counter[str] = field(default_factory=Counter)

    def __sub__(self, other: "Count") -> "Count":
        fetched = self.fetched_bytes - other.fetched_bytes
        return Count(self.bundles - other.bundles, fetched, self.opcodes - other.opcodes)


def _parse(text: str) -> _Instruction | None:
    if not (match := _INSTRUCTION.search(text)):
        return None
    result, opcode, rest = match.groups()
    guard = (found[2], not found[1]) if (found := _GUARD.search(rest)) else None
    is_scalar = not opcode.startswith("v")
    operands = _OPERAND.findall(_GUARD.sub("", rest)) if is_scalar else []
    return _Instruction(opcode, result, guard, tuple(operands), rest)


class Program:
    """One kernel's `final_bundles` listing."""

    def __init__(self, listing: str) -> None:
        self._bundles: list[list[_Instruction]] = []
        self._regions: dict[str, int] = {}
        for line in listing.splitlines():
            if match := _BUNDLE.match(line):
                self._regions |= dict.fromkeys(_REGION.findall(line), len(self._bundles))
                parsed = map(_parse, _COMMENT.sub("", match[1]).split(";;"))
                self._bundles.append([instruction for instruction in parsed if instruction])

    def run(self, scalars: Sequence[Sequence[int]]) -> Count:
        """`scalars` are the words of the kernel's leading operands."""
        machine, visits = _Machine(scalars), Counter[int]()
        jumps: dict[int, int] = {}  # by the clock at which they are taken
        at = clock = 0
        while at < len(self._bundles):
            visits[at] += 1
            if (region := machine.issue(self._bundles[at])) is not None:
                # The exit bundle alone does not list its regions.
                jumps[clock + _DELAY_SLOTS] = self._regions.get(region, len(self._bundles) - 1)
            at, clock = jumps.pop(clock, at + 1), clock + 1
        count = Count(clock, machine.fetched_bytes)
        for at, times in visits.items():
            for instruction in self._bundles[at]:
                count.opcodes[instruction.opcode] += times
        return count


class _Machine:
    """Scalar registers and memory. What is absent from them is unknown, and must decide nothing."""

    def __init__(self, scalars: Sequence[Sequence[int]]) -> None:
        self.fetched_bytes = 0
        self._scalars = scalars
        self._registers: dict[str, int | None] = {}
        self._memory: dict[int, int | None] = {}
        self._allocations: dict[str, int] = {}

    def issue(self, bundle: Sequence[_Instruction]) -> str | None:
        """Returns the region that the bundle branches to. All its reads come before its writes."""
        written: dict[str, int | None] = {}
        region = None
        for instruction in bundle:
            name = instruction.opcode.partition(".")[0]
            if name in _RENAMINGS or (name[0] == "v" and (instruction.result or "v")[0] == "v"):
                continue
            if instruction.guard:
                register, enabling = instruction.guard
                if (value := self._registers.get(register)) is None:
                    if name == "sbr":
                        raise ValueError(f"a branch depends on data: {instruction.text}")
                    written[instruction.result or ""] = None
                    continue
                if bool(value) != enabling:
                    continue
            if name == "sbr":
                region = instruction.text.rpartition("$region")[2].strip(" }")
            else:
                written[instruction.result or ""] = self._execute(name, instruction)
        self._registers |= written
        return region

    def _value(self, operand: str) -> int | None:
        if operand[0] == "#":
            return self._allocations.setdefault(operand, (len(self._allocations) + 1) * _SPACING)
        return self._registers.get(operand) if operand[0] in "sp" else int(operand, 0) & _WORD

    def _execute(self, name: str, instruction: _Instruction) -> int | None:
        opcode = instruction.opcode
        if name == "inlined_call_operand":
            index = int(re.findall(r"index: (\d+)", instruction.text)[0])
            by_value = opcode.endswith("<no")
            return self._scalars[index][0] if by_value else (index + 1) * _SPACING
        given = list(map(self._value, instruction.operands))
        if name == "sst":
            *address, value = given
            self._memory[sum(map(_known, address))] = value
            return None
        if name == "dma":
            self._copy(opcode, given)
            return None
        if None in given or name in ("sfence", "shalt", "vpop"):
            return None
        values = list(map(_known, given))
        if name == "sld":
            return self._memory.get(sum(values))
        if name == "scmp":
            _, relation, kind, *_ = opcode.split(".")
            return int(getattr(operator, relation)(*map(_signed if kind == "s32" else int, values)))
        if name not in _ARITHMETIC:
            raise ValueError(f"no meaning is known for `{opcode}`")
        return _ARITHMETIC[name](*values) & _WORD

    def _copy(self, opcode: str, operands: Sequence[int | None]) -> None:
        if opcode == "dma.hbm_to_vmem":
            self.fetched_bytes += _known(operands[1]) * _GRANULE_BYTES
        elif opcode.endswith("_to_smem"):
            # A DMA's address is the operand's, shifted left by 4.
            index = (_known(operands[0]) >> 4) // _SPACING - 1
            self._memory |= _placed(self._scalars[index], _known(operands[2]))


def _placed(words: Sequence[int], address: int) -> Mapping[int, int]:
    return {address + n: word & _WORD for n, word in enumerate(words)}


def _known(value: int | None) -> int:
    if value is None:
        raise ValueError("an address or a size depends on data")
    return value
