"""The immutable records behind a result, and the message for each termination reason."""
