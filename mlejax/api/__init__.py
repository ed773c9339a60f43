"""The entry points and result classes that users call."""
