"""Where the config, the control socket and the state live."""

import os
import stat

# sockaddr_un holds 104 bytes on macOS and 108 on Linux.
MAX_SOCKET_PATH = 100


def _xdg(variable: str, fallback: str) -> str:
    value = os.environ.get(variable, "")
    return value if os.path.isabs(value) else os.path.expanduser(fallback)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def named_config(option: str | None) -> str | None:
    """The file that `--config` or JUMPD_CONFIG names."""
    path = option or os.environ.get("JUMPD_CONFIG")
    return _absolute(path) if path else None


def default_config() -> str:
    """The first usual file that exists, or else where the user's would go."""
    own = os.path.join(_xdg("XDG_CONFIG_HOME", "~/.config"), "jumpd", "config.toml")
    system = "/etc/jumpd/config.toml"
    return system if not os.path.exists(own) and os.path.exists(system) else own


def same_file(one: str, other: str) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def state_dir() -> str:
    path = os.environ.get("JUMPD_STATE_DIR")
    return _absolute(path) if path else os.path.join(_xdg("XDG_STATE_HOME", "~/.local/state"), "jumpd")


def user_name() -> str:
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # Containers often run under a number that has no name.
        return os.environ.get("USER") or str(os.geteuid())


def socket_path(config: str | None) -> str:
    """The socket of the daemon that serves `config`, which is None for the default file."""
    if path := os.environ.get("JUMPD_SOCKET"):
        return _absolute(path)
    name = "control.sock"
    if config and not same_file(config, default_config()):
        import zlib

        name = f"control-{zlib.crc32(os.fsencode(os.path.realpath(config))):08x}.sock"
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    # Not TMPDIR, which differs from shell to shell: all of a user's commands must agree.
    folder = f"{runtime}/jumpd" if _owned(runtime) else f"/tmp/jumpd-{os.geteuid()}"
    path = f"{folder}/{name}"
    if not os.path.exists(path) and _owned(service := f"/run/jumpd-{user_name()}"):
        return f"{service}/{name}"  # The system unit's RuntimeDirectory.
    return path


def _owned(folder: str) -> bool:
    try:
        return os.stat(folder).st_uid == os.geteuid()
    except OSError:
        return False


def prepare_socket_folder(path: str) -> None:
    """Make the socket's folder, and refuse one in which another user could swap the socket."""
    if len(os.fsencode(path)) > MAX_SOCKET_PATH:
        raise OSError(
            f"the socket path {path} is over {MAX_SOCKET_PATH} bytes; set JUMPD_SOCKET to a shorter one"
        )
    folder = os.path.dirname(path)
    os.makedirs(folder, 0o700, exist_ok=True)
    info = os.stat(folder)
    shared = info.st_mode & stat.S_IWOTH and not info.st_mode & stat.S_ISVTX
    if shared or not {info.st_uid, os.lstat(folder).st_uid} <= {0, os.geteuid()}:
        raise OSError(
            f"another user can write to {folder}; set JUMPD_SOCKET to a path in a folder of your own"
        )
