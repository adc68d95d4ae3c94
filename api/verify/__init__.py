"""Checks a target against the reference, on cases made from the spec alone."""

from attnc.verify.report import Failure, Report
from attnc.verify.run import build, verify

__all__ = ["Failure", "Report", "build", "verify"]
