"""The daemon: wiring, ports, signals, and what it does for each command."""
