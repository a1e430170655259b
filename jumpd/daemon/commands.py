"""What the daemon does for each command but `connect`, which the control listener serves itself."""

import asyncio
import dataclasses
import json
import os
from functools import partial

from jumpd.config.schema import Forward
from jumpd.control.client import CommandError
from jumpd.core.address import Address, parse_listen, parse_target
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.durations import LONGEST, parse_duration
from jumpd.core.text import printable
from jumpd.daemon import doctor
from jumpd.daemon.daemon import Daemon, Mode
from jumpd.listeners.control import Handler, Peer
from jumpd.report.log import log
from jumpd.ssh import keys
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import chain_name
from jumpd.tunnel.request import TunnelOptions, named_plan

RUN_ENDED = Failure(Cause.FINISHED, "The command under `jumpd run` ended and left this tunnel open.")


async def status(daemon: Daemon, peer: Peer) -> None:
    peer.say("done", json=json.dumps(daemon.snapshot()))


async def unsaved(daemon: Daemon, peer: Peer) -> None:
    records = [dataclasses.asdict(record) for record in daemon.tunnels.history.unsaved]
    peer.say("done", json=json.dumps(records), state=daemon.state)


async def reload(daemon: Daemon, peer: Peer) -> None:
    daemon.reload()
    peer.say("done", path=daemon.config.path)


async def stop(daemon: Daemon, peer: Peer) -> None:
    daemon.stop(drain=not peer.request.get("now"))
    peer.say("stopping", tunnels=len(daemon.tunnels), drain=daemon.config.limits.drain, pid=os.getpid())
    await peer.wait_closed()  # The command learns from our closing that we are done.


async def step_down(daemon: Daemon, peer: Peer) -> None:
    if daemon.mode is not Mode.ON_DEMAND:
        raise CommandError(
            f"a daemon is already running on {daemon.lock.path} (pid {os.getpid()}); see `jumpd status`"
        )
    forwards = [dataclasses.replace(one, listen=at) for at, one in daemon.forwards(daemon.added_ports)]
    daemon.step_down()
    peer.say("done", forwards=json.dumps([dataclasses.astuple(forward) for forward in forwards]))


def inherit_forwards(daemon: Daemon) -> None:
    for listen, to, via, allow, options, *_ in json.loads(daemon.lock.inherited):
        try:
            daemon.add_forward(
                Forward(Address(*listen), Address(*to), via, allow, tuple(map(tuple, options))), DialContext()
            )
        except CommandError as error:
            log.warning("port_unavailable", message=str(error))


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
    daemon.pool.around.keyring.add(key, lifetime)
    log.info("key_added", fingerprint=keys.fingerprint(key.public_data), seconds=lifetime)
    peer.say("done", fingerprint=keys.fingerprint(key.public_data))


async def forward(daemon: Daemon, peer: Peer) -> None:
    request, choices = peer.request, _checked_options(daemon, peer)
    try:
        listen, to = parse_listen(request.get("listen", "0")), parse_target(request["host"], request["port"])
    except ValueError as error:
        raise CommandError(str(error), 2) from None
    allow = request.get("allow", "owner")
    if not listen.loopback and allow != "all":
        raise CommandError(
            f"other machines would get in on {listen} with no login; add --allow all if you mean it", 2
        )
    options = tuple(sorted(choices.overrides.items()))
    address = daemon.add_forward(Forward(listen, to, choices.via, allow, options), peer.context().absent())
    peer.say("done", host=address.host, port=address.port, listen=address, to=to)


async def login(daemon: Daemon, peer: Peer) -> None:
    context = peer.context(force=True)
    daemon.pool.around.keyring.note_agent(context)
    plan = named_plan(daemon.config, peer.request.get("hop", ""))
    chains = [await daemon.services.resolver.chain(daemon.config, hops, context) for hops in plan.ways]
    if not any(chains):
        raise CommandError("`direct` has no bastion to log in to; name one", 2)
    link = await daemon.pool.link([chain for chain in chains if chain], context, plan.settings)
    peer.say("done", link=chain_name(link.chain), user=link.hop.user)


async def claim(daemon: Daemon, peer: Peer) -> None:
    """`jumpd run` takes its private daemon, which reports to it and lives no longer than it does."""
    if daemon.mode is not Mode.PRIVATE or daemon.claimed:
        raise CommandError("this daemon is not private")

    def report(record: Record) -> None:
        peer.say("record", json=json.dumps(dataclasses.asdict(record)))

    daemon.claimed = True
    try:
        daemon.services.defaults = _checked_options(daemon, peer)
        key = keys.generate()
        daemon.owner_keys.generated.add(key.public_data)
        daemon.tunnels.watchers.append(report)
        if (address := daemon.ssh_address) is None:
            raise CommandError("no local port is free for the SSH listener")
        host_key = keys.public_line(daemon.host_key.public_data)
        peer.stop_pulse()
        peer.say(
            "done",
            host=address.host,
            port=address.port,
            key=key.export_private_key().decode(),
            host_key=host_key,
            drain=daemon.config.limits.drain,
        )
        await peer.next()
    finally:
        daemon.stop(dismissal=RUN_ENDED)
    await peer.wait_closed()


def _checked_options(daemon: Daemon, peer: Peer) -> TunnelOptions:
    choices = peer.choices()
    if choices.via is not None:
        named_plan(daemon.config, choices.via)
    return choices


def handlers(daemon: Daemon) -> dict[str, Handler]:
    commands = (status, unsaved, reload, stop, step_down, add_key, forward, login, claim, doctor.doctor)
    return {command.__name__: partial(command, daemon) for command in commands}
