"""A local SSH jump host that never hangs."""

__version__ = "0.2.0"
