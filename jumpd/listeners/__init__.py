"""The ways in. Each turns a client into a tunnel request."""
