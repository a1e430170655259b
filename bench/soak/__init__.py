"""Tunnels of every kind under faults of every kind: `python -m bench.soak`."""
