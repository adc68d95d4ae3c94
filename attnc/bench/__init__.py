"""Time generated kernels beside hand-written rivals and the hardware's floor.

`suite`, `parts` and `draw` name the cases, `problem` and `tables` make their tensors, and `timing`
and `floor` measure. `rivals` lists the other kernels, which `calls` and `flex` call. `run` puts
these together for one case, and `training` does so for forward and backward passes. `session` runs
them all; `report` prints the results, and `page` and `chart` show them.
"""
