"""Objectives that wrap a likelihood."""
