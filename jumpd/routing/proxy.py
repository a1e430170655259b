"""What of its caller a ProxyCommand can be seen to depend on. That much goes into the link key."""

import contextlib
import functools
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping

from jumpd.config.files import Stamp, read_bytes, read_text, stamp
from jumpd.config.schema import Bastion
from jumpd.ssh.hop import Proxy

# Variables that choose an account, a cluster or a proxy for the cloud tools used as ProxyCommands.
_IDENTITY = re.compile(
    r"^(AWS|CLOUDSDK|GOOGLE|GCLOUD|GCP|AZURE|ARM|OCI|CF|TUNNEL|TELEPORT|TSH|BOUNDARY|VAULT)_|^KUBECONFIG$"
    r"|^HOME$|(^|_)(PROFILE|ACCOUNT|PROJECT|TENANT|SUBSCRIPTION|REGION|CLUSTER|PROXY)$",
    re.IGNORECASE,
)
# These lead wherever their arguments and those variables say.
WELL_KNOWN = {
    "aws",
    "gcloud",
    "cloudflared",
    "corkscrew",
    "kubectl",
    "nc",
    "ncat",
    "netcat",
    "socat",
    "ssh",
    "tsh",
}
# Scripts name these for their own housekeeping, and they differ between a terminal and a service.
_HOUSEKEEPING = {"_", "PATH", "PWD", "OLDPWD", "SHELL", "SHLVL", "TERM", "TMPDIR", "LANG", "SSH_AUTH_SOCK"}
MAX_SCRIPT = 64 * 1024
# The shell's own syntax, and socat's ways to run another program.
_RUNS_MORE = re.compile(r"[`;|&*?<]|\$\(|(?i:\b(exec|system|shell):)")
# A line of an ssh_config by which some host may differ from one caller to the next.
_DEPENDS_ON_CALLER = re.compile(
    r"(?im)^[ \t]*(match\b.*\bexec\b"
    r"|[^#\s].*(\$|[\s=\"]\.\.?/)"
    r"|proxycommand[\s=]+(?![\s=]|(ssh|none)\b))"
)
_INCLUDE = re.compile(r"(?im)^[ \t]*include\b")


def describe(
    command: str, own: Bastion, env: Mapping[str, str], cwd: str | None, *, ssh_files: Collection[str]
) -> Proxy:
    """`ssh_files` are those of ssh_config, which a nested ssh reads too."""
    named = set(re.findall(r"\$\{?(\w+)", command))
    identity = tuple(
        sorted((name, value) for name, value in env.items() if name in named or _IDENTITY.search(name))
    )
    # A variable such as KUBECONFIG may hold a relative path too.
    text = " ".join([command, *(value for _, value in identity if "/" in value or "." in value)])
    relative = re.search(r"(?<![\w/.~])\.\.?/", text) or _files_named(text, cwd)
    folder = cwd if relative else None
    program, words = _program(command, env, cwd)
    if own.share:
        return Proxy(command, identity, own.env, folder)
    name = os.path.basename(words[0])
    known = name in WELL_KNOWN and not _RUNS_MORE.search(command)
    if known and not (name == "ssh" and _ssh_varies(program, words, ssh_files, cwd)):
        # A project may put a wrapper of the same name first on its PATH.
        return Proxy(command, identity, own.env, folder, (program,))
    scripts = [program, *(os.path.join(cwd or "/", word) for word in words[1:])]
    source = "\n".join(map(_script, scripts))
    variables = set(re.findall(r"\w+", source)) & set(env) - _HOUSEKEEPING
    clues = (program, *_files_named(source, cwd), *(f"{name}={env[name]}" for name in sorted(variables)))
    return Proxy(command, identity, own.env, folder, clues, opaque=True)


def _ssh_varies(program: str, words: list[str], files: Collection[str], cwd: str | None) -> bool:
    """The nested ssh asks about another host than we did, so all of its config counts."""
    named = [os.path.join(cwd or "/", path) for path in re.findall(r"\0-\w*F\0?([^\0]+)", "\0".join(words))]
    named = named or [os.path.expanduser("~/.ssh/config")]
    read = (_file_varies(path, stamp(path), includes_known=path in files) for path in {*files, *named})
    return any(read) or bool(_script(program))


@functools.lru_cache(maxsize=256)
def _file_varies(path: str, _version: Stamp, *, includes_known: bool) -> bool:
    try:
        text = read_text(path)
    except OSError:
        return False
    return bool(_DEPENDS_ON_CALLER.search(text) or (not includes_known and _INCLUDE.search(text)))


def _program(command: str, env: Mapping[str, str], cwd: str | None) -> tuple[str, list[str]]:
    """The file that the command runs, and the command's words."""
    words = command.split()
    with contextlib.suppress(ValueError):
        words = [os.path.expanduser(word) for word in shlex.split(command)]
    words = words or [""]
    if "/" in words[0]:
        return os.path.join(cwd or "/", words[0]), words
    folders = (os.path.join(cwd or "/", folder) for folder in env.get("PATH", os.defpath).split(os.pathsep))
    return os.path.realpath(shutil.which(words[0], path=os.pathsep.join(folders)) or "/"), words


def _script(path: str) -> str:
    """The text of a small script, without its comments. A compiled program has nothing to read."""
    with contextlib.suppress(OSError, ValueError):
        data = read_bytes(path, MAX_SCRIPT)
        if b"\0" not in data:
            return re.sub(r"(?m)^\s*#.*", "", os.fsdecode(data))
    return ""


def _files_named(text: str, cwd: str | None) -> list[str]:
    """The files in the caller's folder that the text may mean."""
    words = set(re.findall(r"(?<![\w/.$~-])[\w.][\w./-]*", text)) - {".", ".."}
    paths = (os.path.normpath(os.path.join(cwd, word)) for word in words) if cwd else ()
    return sorted(path for path in paths if os.path.isfile(path))
