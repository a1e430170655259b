"""`jumpd setup ssh --install` and `--uninstall`: edits ssh_config, and keeps every other byte of it."""

import contextlib
import os
import pwd
import stat
import tempfile
from pathlib import Path

from jumpd.cli.ssh_block import read_files
from jumpd.config.schema import Config
from jumpd.control.errors import CommandError
from jumpd.openssh import block


def _usual_file(config: Config) -> Path:
    if config.ssh_config is False:
        raise CommandError(
            f"{config.path} has `ssh_config = false`; remove that, or paste the block yourself", 2
        )
    # ssh finds its file through the passwd entry, and not through HOME.
    home = pwd.getpwuid(os.getuid()).pw_dir
    return Path(config.ssh_config) if isinstance(config.ssh_config, str) else Path(home, ".ssh", "config")


def put(config: Config, new: str) -> list[str]:
    """Put `new` on top of the file that has a block now, or of the usual one. Returns what was done."""
    usual = _usual_file(config)
    try:
        texts = read_files(config).texts()
    except CommandError:
        texts = {str(usual): _read(usual)}  # The block must come out even of a file that ssh rejects.
    files = [Path(path) for path, text in texts.items() if block.is_in(text)] or [usual]
    edits = {}
    try:
        for path in files:
            old = _read(path)
            top = new.replace("\n", "\r\n") if old.partition("\n")[0].endswith("\r") else new
            edits[path] = old, top * (path == files[0]) + block.removed(old)
    except ValueError as error:
        raise CommandError(f"{path}: {error}", 2) from None
    done = [_replace(path, old, text) for path, (old, text) in edits.items() if text != old]
    return done or [f"{files[0]} has {'this block already' if new else 'no block of jumpd'}"]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None


def _replace(path: Path, old: str, new: str) -> str:
    # An `Include folder/*` passes over a name that starts with a dot.
    real, backup = path.resolve(), path.with_name(f".{path.name}.before-jumpd")
    try:
        real.parent.mkdir(0o700, exist_ok=True)
        was = real.stat() if real.exists() else None
        if was:
            _write(backup, old, was)
        _write(real, new, was)
    except OSError as error:
        advice = "print the block without --install, and paste it where that file is made"
        raise CommandError(f"can't write {real}: {error.strerror}; it is unchanged, so {advice}") from None
    return f"wrote {path}" + (f", and kept what it was in {backup}" if was else "")


def _write(path: Path, text: str, like: os.stat_result | None) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=".jumpd-", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(os.fsencode(text))
            file.flush()
            if like:
                os.fchmod(descriptor, stat.S_IMODE(like.st_mode))
                os.fchown(descriptor, like.st_uid, like.st_gid)
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
