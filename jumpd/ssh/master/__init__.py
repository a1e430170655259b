"""Logins that only ssh can make. An `ssh` master of our own logs in, and its proxy protocol is a Session."""
