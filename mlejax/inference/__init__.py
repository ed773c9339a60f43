"""Intervals, hypothesis tests, the delta method, margins, profiles and the bootstrap."""
