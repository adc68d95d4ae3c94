"""The differential fuzzer: a seed gives a spec and its calls, which a target and the reference run.

`python tests/fuzz.py` is its command, and tests/fuzzing holds the seeds of CI.
"""
