"""Config for the OpenSSH client, which finds the real ~/.ssh whatever $HOME says unless it is given `-F`."""

import shlex

from .daemon import JUMPD, Jumpd

# The default exchange costs ten times the CPU, which would be most of what a test run uses.
CHEAP_KEX = "KexAlgorithms curve25519-sha256"


def _hops(through):
    if through is None or isinstance(through, Jumpd):
        return []
    return list(through) if isinstance(through, list | tuple) else [through]


def client_host(target, through):
    """Where a client that goes this way has to run."""
    if isinstance(through, Jumpd):
        return through.host
    return [*_hops(through), target][0].host.client


def write_config(folder, key, target, through, connect_options):
    """Write a config for `target.address`, with the host keys as they are now, and return its path."""
    hops = _hops(through)
    lines = []
    for i, hop in enumerate(hops):  # by alias, since ProxyJump can't spell a login name such as via=a@b,c
        lines += [f"Host hop{i}", f"HostName {hop.address}", f"Port {hop.port}", f'User "{hop.user}"']
        lines.append(f"ProxyJump hop{i - 1}" if i else "ProxyJump none")
    lines.append("Host *")
    if hops:
        lines.append(f"ProxyJump hop{len(hops) - 1}")
    if isinstance(through, Jumpd):
        # The variables are spelt out, so that this reaches the lab's daemon whoever runs it.
        variables = [f"{name}={value}" for name, value in through.private_env.items()]
        command = shlex.join(["env", *variables, JUMPD, "connect", *map(str, connect_options)])
        lines.append(f"ProxyCommand {command.replace('%', '%%')} %h %p")
        if "--fdpass" in connect_options:
            lines.append("ProxyUseFdpass yes")
    known_hosts = folder / "known_hosts"
    known_hosts.write_text("".join(endpoint.known_hosts for endpoint in [*hops, target]))
    lines += [
        f"User {target.user}",
        f"Port {target.port}",
        f"IdentityFile {key.path}",
        "IdentitiesOnly yes",
        "IdentityAgent none",
        "BatchMode yes",
        "ServerAliveInterval 0",  # Debian turns it on under BatchMode
        f"UserKnownHostsFile {known_hosts}",
        "GlobalKnownHostsFile /dev/null",
        "StrictHostKeyChecking accept-new",
        "UpdateHostKeys no",
        CHEAP_KEX,
    ]
    path = folder / "ssh_config"
    path.write_text("\n".join([*lines, ""]))
    return path
