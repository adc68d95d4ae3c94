"""A call on torch tensors: their checks, and what torch.compile records."""
