"""A likelihood, its start and its data, validated together."""
