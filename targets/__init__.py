"""A folder a target."""
