"""The log, the metrics and the history."""
