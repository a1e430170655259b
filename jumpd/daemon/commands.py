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
from jumpd.daemon import doctor, handover, login, runs, teardown
from jumpd.daemon.daemon import Daemon
from jumpd.daemon.doors import Doors
from jumpd.listeners.connect import ConnectListener
from jumpd.listeners.control import Handler
from jumpd.listeners.peer import Peer
from jumpd.report.log import log
from jumpd.ssh import keys
from jumpd.tunnel.ssh_routes import Adopter


async def status(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    peer.say("done", json=json.dumps(daemon.snapshot(doors)))


async def unsaved(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    records = [dataclasses.asdict(record) for record in daemon.history.unsaved]
    open_now = daemon.snapshot()["tunnels"]
    peer.say("done", json=json.dumps(records), state=daemon.state, open=json.dumps(open_now))


async def reload(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    if run := doors.scope.run:
        run.config = await runs.read_config(daemon)
        for forward in runs.open_ports(daemon, doors):
            peer.notify(str(forward["why"]))
    else:
        daemon.reload()
    peer.say("done", path=daemon.config.path)


async def stop(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    if doors.scope.run:
        await runs.stop(daemon, doors, peer)
        return
    if named := runs.names(daemon.snapshot()["runs"]):
        if not peer.request.get("now"):
            raise CommandError(f"stopping would end {named}; wait for that, or run `jumpd stop --now`")
        peer.notify(f"this ends {named}")
    daemon.stop(drain=not peer.request.get("now"))
    tunnels = len(daemon.tunnels) + len(daemon.predecessors.tunnels)
    peer.say("stopping", tunnels=tunnels, drain=daemon.config.limits.drain)
    await peer.wait_closed()  # The command learns from our closing that we are done.


async def add_key(daemon: Daemon, doors: Doors, peer: Peer) -> None:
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
    doors.keyring.add(key, lifetime)
    log.info("key_added", fingerprint=keys.fingerprint(key.public_data), seconds=lifetime)
    peer.say("done", fingerprint=keys.fingerprint(key.public_data))


async def forward(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    request, chosen = peer.request, peer.options(doors.scope.config())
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
    address = await doors.forwards.add(
        Forward(listen, to, chosen.via, allow, options), peer.context().unattended()
    )
    peer.say("done", host=address.host, port=address.port, listen=address, to=to)


async def report(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    if daemon.stopping:
        peer.say("stop")
    await daemon.predecessors.follow(peer)


def dispatcher(daemon: Daemon, doors: Doors) -> Handler:
    commands = (
        *(status, unsaved, reload, stop, report, add_key, forward, login.login, doctor.doctor),
        *(handover.restart, handover.hand_over, runs.capture, runs.look_up, runs.fate),
        *(teardown.close, teardown.remove_forward, teardown.list_keys, teardown.remove_key, teardown.logout),
    )
    handlers: dict[str, Handler] = {one.__name__: partial(one, daemon, doors) for one in commands}
    scope = doors.scope
    adopter = Adopter(scope, daemon.resolver, daemon.pool)
    handlers["connect"] = ConnectListener(scope, doors.keyring, daemon.resolver, adopter).serve
    handlers["join"] = partial(runs.join, daemon, partial(dispatcher, daemon))

    async def dispatch(peer: Peer) -> None:
        op = peer.request.get("op", "")
        if op not in handlers:
            raise CommandError(f"the daemon knows no request {printable(op, 40)!r}; run `jumpd restart`")
        # Tunnels and runs stay with the daemon that they began on. All else is for the one that serves now.
        if op != "connect" and "for_held" not in peer.request and not scope.run:
            while not daemon.settled.is_set():
                await daemon.settled.wait()
            if daemon.retired:
                peer.say("moved")
                return
        if op in ("forward", "login") and scope.refusal:
            raise CommandError(scope.refusal.message, 2)
        await handlers[op](peer)

    return dispatch
