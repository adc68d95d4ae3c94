"""The part `training`: `op.dense` forward and backward, beside the kernels that trainers use.

`cases` names them, `problem` makes their tensors, `rivals` calls the other kernels, `judge` checks
all results, and `run` times one case.
"""
