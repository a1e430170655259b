"""Decisions, with no I/O and no clock: time and randomness are passed in."""
