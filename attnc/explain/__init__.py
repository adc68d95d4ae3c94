"""What `attnc explain` shows of a mask: its tiles, its intervals, and what slows it."""
