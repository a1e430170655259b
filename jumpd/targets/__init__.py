"""One target: the admission of new connections, and probes."""
