"""Small helpers that several layers use. The optimizers import them, so they need only JAX."""
