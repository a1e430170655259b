"""The command line of a master: the caller's own ssh for that hop, less all that is not the login."""

import os
from collections.abc import Sequence

from jumpd.openssh import arguments as ssh_arguments
from jumpd.ssh.hop import Hop, SshCommand

_POLICIES = {"strict": "yes", "off": "no"}
_FIXED = {
    "ClearAllForwardings": "yes",
    "ControlMaster": "yes",
    "ControlPersist": "no",
    "ConnectionAttempts": "1",
    "GlobalKnownHostsFile": os.devnull,
    "PermitLocalCommand": "no",
    "ServerAliveInterval": "0",
    "Tunnel": "no",
    "UpdateHostKeys": "no",
    "CheckHostIP": "no",
    "FingerprintHash": "sha256",
    "VisualHostKey": "no",
    # In batch mode ssh would pass over a locked key in silence, and earn a failed login.
    "BatchMode": "no",
}
# An older ssh may not know these, so they are given only where ssh_config has them.
_IF_SET = {
    "forkafterauthentication": "no",
    "remotecommand": "none",
    "channeltimeout": "none",
    "stdinnull": "no",
}
# jumpd sets the route, the log and the control socket, so the caller's options for those are dropped.
_REPLACED = frozenset("EJMNOSWfnqvy")


def dials_itself(hop: Hop) -> bool:
    """Otherwise ssh is given a connection of jumpd's on its stdin and stdout."""
    return hop.proxy is not None or "BindInterface" in dict(hop.login.ssh_only)


def _quoted(path: str) -> str:
    return '"' + path.replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"') + '"'


def arguments(
    hop: Hop, ssh: SshCommand, folder: str, *, policy: str, keys: Sequence[str], agent: str, may_talk: bool
) -> list[str]:
    """`folder` is for its socket, its log and its first known_hosts. `keys` are files to add."""
    rules, hosts = hop.login, (os.path.join(folder, "known_hosts"), *hop.host_keys.files)
    settings = _FIXED | {key: value for key, value in _IF_SET.items() if key in ssh.settings}
    settings |= {
        "UserKnownHostsFile": " ".join(map(_quoted, hosts)),
        "StrictHostKeyChecking": _POLICIES.get(policy, policy),
        "IdentityAgent": "SSH_AUTH_SOCK" if agent else "none",
        "NumberOfPasswordPrompts": str(rules.answer_tries),
    }
    if hop.proxy:
        settings["ProxyCommand"] = hop.proxy.command.replace("%", "%%")
    elif not dials_itself(hop):
        settings["ProxyCommand"] = "-"
        if ssh.settings.get("canonicalizehostname") == ["true"] and "proxyjump" not in ssh.settings:
            # Under `yes`, ssh would not canonicalize the name, since our connection looks like a proxy.
            settings["CanonicalizeHostname"] = "always"
    if "ProxyUseFdpass" not in dict(rules.ssh_only):
        settings["ProxyUseFdpass"] = "no"
    if keys:  # Keep added keys out of the agent, where every caller could use them for ever.
        settings["AddKeysToAgent"] = "no"
    if not may_talk:  # Merely starting one of these can send a push.
        settings |= {"KbdInteractiveAuthentication": "no", "PasswordAuthentication": "no"}
    # Once ssh is given a key, it no longer tries its usual ones by itself.
    usual = filter(os.path.exists, rules.identity_files) if keys and rules.usual_files else ()
    ours: list[ssh_arguments.Option] = [
        *((letter, None) for letter in "NTaxv"),
        ("E", os.path.join(folder, "log")),
        ("S", os.path.join(folder, "socket")),
        *(("o", f"{key}={value}") for key, value in settings.items()),
        *(("o", f"IdentityFile={_quoted(path)}") for path in (*ssh.identity_files, *keys, *usual)),
    ]
    options, places = ssh_arguments.split(list(ssh.arguments))
    kept = (one for one in options if one[0] not in _REPLACED and not ssh_arguments.sets_way(one))
    return ssh_arguments.join([*ours, *kept], places[:1])
