"""The daemon's side of `jumpd run`."""

import dataclasses
import json

from jumpd.access.owner_keys import certificate_for
from jumpd.control.client import CommandError
from jumpd.core.causes import Cause, Outcome, Record
from jumpd.daemon.daemon import Daemon, Mode
from jumpd.listeners.control import Peer
from jumpd.ssh import keys

RUN_ENDED = Outcome(Cause.FINISHED, "The command under `jumpd run` ended and left this tunnel open.")


async def claim(daemon: Daemon, peer: Peer) -> None:
    """`jumpd run` takes its private daemon, which reports to it and lives no longer than it does."""
    if daemon.mode is not Mode.PRIVATE or daemon.claimed:
        raise CommandError("this daemon is not private")

    def report(record: Record) -> None:
        peer.say("record", json=json.dumps(dataclasses.asdict(record)))

    daemon.claimed = True
    try:
        daemon.tunnels.defaults = peer.options(daemon.config)
        if "cwd" in peer.request:
            daemon.tunnels.context = peer.context().unattended()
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
            certificate=certificate_for(key),
            host_key=host_key,
            drain=daemon.config.limits.drain,
        )
        await peer.next()
    finally:
        daemon.stop(dismissal=RUN_ENDED)
    await peer.wait_closed()
