"""The spec language. Only `attnc.dsl.reference` needs torch."""

from attnc.dsl.program import Program, parse, parse_file

__all__ = ["Program", "parse", "parse_file"]
