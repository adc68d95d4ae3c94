"""Search a target's schedules on a device, and keep the winners in `attnc.tuned`.

`search` decides what to time, `trials` times it, `tasks` compiles and verifies, and `run` puts
these together.
"""
