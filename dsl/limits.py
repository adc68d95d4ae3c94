"""Bounds on a spec's size. They keep the time, memory and stack of every later pass bounded."""

from attnc.dsl.errors import SpecError

FILE_SIZE = 1_000_000  # bytes of a file, or characters of a string
TOKENS = 25_000  # in a file and all that it uses
FILES = 64  # reached through `use`
NAME_LENGTH = 100  # a block's name becomes part of file names
NUMBER_LENGTH = 100
ANCESTORS = 64  # of one block
# Of brackets, syntax trees, expansions and the IR. A recursive pass may spend four frames a level.
DEPTH = 150
TERMS = 100_000  # evaluated for one block, once every `def` is expanded
EXPONENT = 64  # of `int ** int`
DIMENSIONS = 8  # of an input
ELEMENTS = 2**40  # the product of its constant dimensions
WIDTH = 576  # of a head
PARTS = 16  # of a format
ROW_BYTES = 4096  # of all its parts
FORMAT_TERMS = 500  # of one of its expressions, with a `let` counted at each use


class PastLimit(SpecError):
    """Nothing looks for the spec's other errors after this one: each search could cost as much."""
