"""Mask analysis, schedules, the statement IR and its printer. Knows no target."""
