"""The three errors that users see."""


class AttncError(Exception):
    """A mistake that the user can mend; the command prints it with no traceback."""


class SpecError(AttncError):
    """A spec is wrong."""


class InputError(AttncError, ValueError):
    """An argument of a call is wrong. Nothing was launched or written."""


class TargetError(AttncError, RuntimeError):
    """A target cannot do this here; the message says what is missing and how to get it."""
