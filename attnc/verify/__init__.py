"""Checks a target against the reference, on cases made from the spec alone."""

from typing import TYPE_CHECKING

from attnc.lazy import on_first_use
from attnc.verify.report import Failure, Report

if TYPE_CHECKING:
    from attnc.verify.run import build, verify
else:
    # These import torch, which making cases and inputs does not need.
    __getattr__ = on_first_use(__name__, {"run": ("build", "verify")})

__all__ = ["Failure", "Report", "build", "verify"]
