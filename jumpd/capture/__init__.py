"""`jumpd run --capture`: turns a command's own TCP connections into tunnels, on Linux.

    jumpd run ── supervisor ── the command and its descendants, under a seccomp filter
        └─────── daemon

The kernel reports each `connect` to the supervisor, which lets it go on or asks the daemon for a tunnel.
"""
