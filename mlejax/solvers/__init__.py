"""Trust-region, quasi-Newton and first-order steps."""
