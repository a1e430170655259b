"""SSH itself: the transport, the login, host keys, credentials and agents."""
