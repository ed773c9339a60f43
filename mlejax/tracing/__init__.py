"""From a user's function to a `Program`, and the proofs about it."""
