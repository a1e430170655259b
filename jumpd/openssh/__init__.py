"""What OpenSSH's own client would do. This runs once for each ssh, so it imports little."""
