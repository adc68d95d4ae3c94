"""Time generated kernels beside hand-written rivals and the hardware's floor.

`suite`, `parts` and `draw` name the cases, `problem` and `tables` make their tensors, `timing` and
`floor` measure, `rivals` lists the other kernels, `calls` and `flex` call them, and `run` puts these
together for one case. `training` does the same for forward and backward passes.
`session` runs them all; `report` prints the results, and `page` and `chart` show them.
"""
