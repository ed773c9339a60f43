"""Data, weights, options and parameter leaves, converted to arrays and a flat free vector."""
