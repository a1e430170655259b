"""What the daemon does for each command but `connect`, which the control listener serves itself."""

import asyncio
import dataclasses
import json
from functools import partial

from jumpd.config.schema import Forward
from jumpd.control.client import CommandError
from jumpd.core.address import parse_listen, parse_target
from jumpd.core.durations import LONGEST, parse_duration
from jumpd.core.text import printable
from jumpd.daemon import doctor, handover, private, undo
from jumpd.daemon.daemon import Daemon
from jumpd.links.reconcile import Demand
from jumpd.listeners.connect import ConnectListener
from jumpd.listeners.control import Handler
from jumpd.listeners.peer import Peer
from jumpd.report.log import log
from jumpd.routing.plan import named_plan
from jumpd.ssh import keys
from jumpd.ssh.hop import Chain, chain_name
from jumpd.tunnel.adopt import Adopter


async def status(daemon: Daemon, peer: Peer) -> None:
    peer.say("done", json=json.dumps(daemon.snapshot()))


async def unsaved(daemon: Daemon, peer: Peer) -> None:
    records = [dataclasses.asdict(record) for record in daemon.history.unsaved]
    open_now = [one for one in daemon.snapshot()["tunnels"] if one.get("outages")]
    peer.say("done", json=json.dumps(records), state=daemon.state, open=json.dumps(open_now))


async def reload(daemon: Daemon, peer: Peer) -> None:
    daemon.reload()
    peer.say("done", path=daemon.config.path)


async def stop(daemon: Daemon, peer: Peer) -> None:
    daemon.stop(drain=not peer.request.get("now"))
    tunnels = len(daemon.tunnels) + len(daemon.predecessors.tunnels)
    peer.say("stopping", tunnels=tunnels, drain=daemon.config.limits.drain)
    await peer.wait_closed()  # The command learns from our closing that we are done.


async def add_key(daemon: Daemon, peer: Peer) -> None:
    source = printable(peer.request.get("source", "the key"))
    try:
        lifetime = parse_duration(peer.request.get("lifetime", LONGEST))
        file = keys.parse_private(peer.request.get("key", ""))
    except ValueError as error:
        raise CommandError(f"{source} can't be used: {error}", 2) from None
    key, ask = file.private, peer.context().ask
    if file.encrypted:
        if ask is None:
            raise CommandError(f"{source} has a passphrase, and there is no terminal to ask on; use ssh-add")
        key = await asyncio.to_thread(file.unlock, await ask(f"Enter passphrase for {source}: ", False) or "")
        if key is None:
            raise CommandError(f"the passphrase for {source} was wrong")
    if key is None:
        raise CommandError(f"{source} is a public or hardware key; give the private key, or use ssh-add", 2)
    daemon.keyring.add(key, lifetime)
    log.info("key_added", fingerprint=keys.fingerprint(key.public_data), seconds=lifetime)
    peer.say("done", fingerprint=keys.fingerprint(key.public_data))


async def forward(daemon: Daemon, peer: Peer) -> None:
    request, chosen = peer.request, peer.options(daemon.config)
    try:
        listen, to = parse_listen(request.get("listen", "0")), parse_target(request["host"], request["port"])
    except ValueError as error:
        raise CommandError(str(error), 2) from None
    allow = request.get("allow", "owner")
    if not listen.loopback and allow != "all":
        raise CommandError(
            f"other machines would get in on {listen} with no login; add --allow all if you mean it", 2
        )
    options = tuple(sorted(chosen.overrides.items()))
    address = await daemon.forwards.add(
        Forward(listen, to, chosen.via, allow, options), peer.context().unattended()
    )
    peer.say("done", host=address.host, port=address.port, listen=address, to=to)


async def login(daemon: Daemon, peer: Peer) -> None:
    if daemon.predecessors.pass_login(peer):
        return
    context = peer.context(force=True)
    daemon.keyring.note_agent(context)
    plan = named_plan(daemon.config, peer.request.get("hop", ""))
    chains = _target_awaiting_login(daemon, peer.request.get("hop", "")) or [
        chain for hops in plan.ways if (chain := await daemon.resolver.chain(hops, context))
    ]
    if not chains:
        raise CommandError("`direct` has no bastion to log in to; name one", 2)
    daemon.launcher.unavailable.clear()  # What stood in a helper's way may have been mended.
    for chain in chains:
        # sshd reads its rules at the login, so only a new link can show that they have changed.
        for link in daemon.pool.group(chain).links:
            link.retired |= bool(link.prohibited)
    async with await daemon.pool.lease(chains, Demand(context, plan.settings)) as link:
        daemon.resolver.logins |= {chain[0] for chain in chains}
        peer.say("done", link=chain_name(link.chain), user=link.hop.user)


def _target_awaiting_login(daemon: Daemon, name: str) -> list[Chain]:
    """A helper's target uses `target_login`, so its name read as a bastion's would give another link."""
    for chain, group in daemon.pool.groups.items():
        refused = group.history.needs_person or group.history.restraint.refusal
        if group.hop.is_target and chain_name(chain) == name and refused and not group.ready():
            return [chain]
    return []


async def report(daemon: Daemon, peer: Peer) -> None:
    if daemon.stopping:
        peer.say("stop")
    await daemon.predecessors.follow(peer)


def dispatcher(daemon: Daemon) -> Handler:
    commands = (
        status,
        unsaved,
        reload,
        stop,
        report,
        handover.restart,
        handover.hand_over,
        add_key,
        forward,
        login,
        undo.close,
        undo.remove_forward,
        undo.list_keys,
        undo.remove_key,
        undo.logout,
        private.claim,
        private.capture,
        private.fate,
        doctor.doctor,
    )
    handlers: dict[str, Handler] = {command.__name__: partial(command, daemon) for command in commands}
    adopter = Adopter(daemon.tunnels, daemon.resolver, daemon.pool)
    handlers["connect"] = ConnectListener(daemon.tunnels, daemon.keyring, daemon.resolver, adopter).serve

    async def dispatch(peer: Peer) -> None:
        op = peer.request.get("op", "")
        if op not in handlers:
            raise CommandError(f"the daemon knows no request {printable(op, 40)!r}; run `jumpd restart`")
        # A tunnel is served by whichever daemon has its descriptors. All else is for the one that stays.
        if op != "connect" and "for_held" not in peer.request:
            while not daemon.settled.is_set():
                await daemon.settled.wait()
            if daemon.retired:
                peer.say("moved")
                return
        if op in ("forward", "login") and daemon.tunnels.bad_config:
            raise CommandError(daemon.tunnels.bad_config.message, 2)
        await handlers[op](peer)

    return dispatch
