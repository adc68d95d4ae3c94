"""Search a target's schedules on a device, and keep the winners.

`search` decides what to time, `trials` times it, `workers` compiles and verifies, and `run` puts
these together. `store` is the file, and `stored` finds a variant's schedule in it by `meaning`.
"""
