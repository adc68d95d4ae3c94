"""Time generated kernels beside hand-written rivals and the hardware's floor.

`suite` names the cases, `problem` makes their tensors, `timing` and `floor` measure, `rivals` lists
the other kernels, `run` puts these together for one case, and `report` prints the result.
"""
