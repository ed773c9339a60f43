"""Benchmarks of mlejax beside its peers: `python -m benchmarks --help`."""
