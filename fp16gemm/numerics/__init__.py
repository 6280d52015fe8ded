"""What each mode computes, in plain JAX."""
