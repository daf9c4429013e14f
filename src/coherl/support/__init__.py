"""Small shared parts, free of JAX."""
