"""Bounds on a spec's size. They keep the time, memory and stack of every later pass bounded."""

FILE_SIZE = 1_000_000  # bytes of a file, or characters of a string
TOKENS = 50_000  # in one file
FILES = 64  # reached through `use`
NAME_LENGTH = 100  # a block's name becomes part of file names
NUMBER_LENGTH = 100
ANCESTORS = 64  # of one block
# Of brackets, syntax trees, expansions and the IR. A recursive pass may spend four frames a level.
DEPTH = 150
TERMS = 100_000  # evaluated for one block, once every `def` is expanded
EXPONENT = 64  # of `int ** int`
