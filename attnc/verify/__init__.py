"""Checks a target against the reference, on cases made from the spec alone."""

from typing import TYPE_CHECKING

from attnc.verify.report import Failure, Report

if TYPE_CHECKING:
    from attnc.verify.run import build, verify
else:

    def __getattr__(name):
        """These import torch, which making cases and inputs does not need."""
        if name not in ("build", "verify"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from attnc.verify import run

        return getattr(run, name)


__all__ = ["Failure", "Report", "build", "verify"]
