"""What of its caller a ProxyCommand can be seen to depend on. That much goes into the link key."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping

from jumpd.config.files import read_bytes
from jumpd.config.schema import Bastion
from jumpd.ssh.hop import Proxy

# Variables that choose an account, a cluster or a proxy for the cloud tools used as ProxyCommands.
_IDENTITY = re.compile(
    r"^(AWS|CLOUDSDK|GOOGLE|GCLOUD|GCP|AZURE|ARM|OCI|CF|TUNNEL|TELEPORT|TSH|BOUNDARY|VAULT)_|^KUBECONFIG$"
    r"|(^|_)(PROFILE|ACCOUNT|PROJECT|TENANT|SUBSCRIPTION|REGION|CLUSTER|PROXY)$",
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


def describe(
    command: str, own: Bastion, env: Mapping[str, str], cwd: str | None, *, ssh_varies: bool
) -> Proxy:
    """`ssh_varies` says that ssh_config itself depends on the caller, so that a nested ssh does too."""
    named = set(re.findall(r"\$\{?(\w+)", command))
    identity = tuple(
        sorted((name, value) for name, value in env.items() if name in named or _IDENTITY.search(name))
    )
    # A variable such as KUBECONFIG may hold a relative path too.
    text = " ".join([command, *(value for _, value in identity if "/" in value or "." in value)])
    relative = re.search(r"(?<![\w/.~])\.\.?/", text) or _files_named(text, cwd)
    folder = cwd if relative else None
    program, words = _program(command, env, cwd)
    known = os.path.basename(words[0]) in WELL_KNOWN - ({"ssh"} if ssh_varies else set())
    if own.share or (known and not re.search(r"[`;|&*?<]|\$\(", command)):
        return Proxy(command, identity, own.env, folder)
    scripts = [program, *(os.path.join(cwd or "/", word) for word in words[1:])]
    source = "\n".join(map(_script, scripts))
    variables = set(re.findall(r"\w+", source)) & set(env) - _HOUSEKEEPING
    clues = (program, *_files_named(source, cwd), *(f"{name}={env[name]}" for name in sorted(variables)))
    return Proxy(command, identity, own.env, folder, clues, opaque=True)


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
