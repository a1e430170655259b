"""The opt-in relay on the last hop: its protocol, the remote program and our end."""
