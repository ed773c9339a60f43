"""The state machine that every fit runs, on NumPy arrays or under `jax.jit`."""
