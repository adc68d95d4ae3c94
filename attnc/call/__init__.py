"""A call, from the top down. Each module imports only those that are listed after it.

loading     a spec's file or text, to an op
op          what users hold: it records a call that torch traces or differentiates, and makes any other
attention   an eager call's four steps: adapt the arrays, check them, pick the kernel, launch
index       the same for an indexer
dense       for the dense call
shared      and for the operations that belong to no variant
entry       what the first two have in common: kernels by device, and `append`
metadata    `check=True`
checks      shapes and types, against the argument table
adapt       which library a call's arrays are of; torch/ and jax/ know each one's ways
plan, dispatch, arrays, tracing, wording
"""
