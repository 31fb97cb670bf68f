"""Memory-efficient adaptive optimizers for JAX, with a sharded training loop."""
