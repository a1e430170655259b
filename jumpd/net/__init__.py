"""Byte streams, sockets, tasks and the clock: the I/O that knows nothing of SSH."""
