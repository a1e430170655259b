"""A tunnel from request to record: open, relay, watch the target, end with a cause."""
