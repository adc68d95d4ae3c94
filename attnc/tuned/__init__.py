"""The schedules that `attnc tune` kept.

`store` is the file, and `stored` finds a variant's schedule in it by `meaning`.
"""
