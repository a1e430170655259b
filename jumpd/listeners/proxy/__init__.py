"""The proxy: SOCKS5 and HTTP on one port. `socks` and `http` turn bytes into bytes, with no I/O."""
