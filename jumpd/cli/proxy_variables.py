"""The environment of `jumpd run --proxy`."""

import os

from jumpd.control.client import CommandError

# `socks5h` has the proxy resolve names. NO_PROXY is the user's, and stays as it is.
_SCHEMES = {"ALL_PROXY": "socks5h", "HTTPS_PROXY": "http", "HTTP_PROXY": "http"}
SCHEMES = _SCHEMES | {name.lower(): scheme for name, scheme in _SCHEMES.items()}


def check() -> None:
    """What jumpd does not take goes direct, which would silently go round the user's own proxy."""
    if taken := [name for name in SCHEMES if os.environ.get(name)]:
        names = ", ".join(taken)
        raise CommandError(
            f"--proxy would override {names}; unset that for this command, or use --capture", 2
        )


def variables(authority: str) -> dict[str, str]:
    """httpx can't start beside a SOCKS proxy. An empty `all_proxy` hides ours, from Python alone."""
    urls = {name: f"{scheme}://{authority}" for name, scheme in SCHEMES.items()}
    return urls | {"all_proxy": "", "NODE_USE_ENV_PROXY": os.environ.get("NODE_USE_ENV_PROXY", "1")}
