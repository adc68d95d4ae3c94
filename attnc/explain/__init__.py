"""What `attnc explain` shows of a mask: its tiles, its intervals, and what slows it."""

MOST_KEYS = 1 << 20
