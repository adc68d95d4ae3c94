"""A call on JAX arrays."""
