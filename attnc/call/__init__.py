"""A call, from its arguments to its launch."""
