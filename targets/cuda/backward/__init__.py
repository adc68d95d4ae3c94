"""The backward pass: a source of its own for each variant."""
