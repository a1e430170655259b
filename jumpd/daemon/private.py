"""The daemon's side of `jumpd run`."""

import dataclasses
import json
import secrets

from jumpd.access.owner_keys import certificate_for
from jumpd.control.client import CommandError
from jumpd.core.address import Address, as_ip
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.selection import Selection
from jumpd.core.text import printable
from jumpd.daemon import last_bytes
from jumpd.daemon.daemon import Daemon, Mode
from jumpd.listeners import capture as captured
from jumpd.listeners.peer import Peer
from jumpd.listeners.proxy.handshake import Credentials
from jumpd.listeners.proxy.listener import ProxyListener
from jumpd.openssh.host import SshHost
from jumpd.routing.adoption import why_left
from jumpd.routing.plan import SshWay
from jumpd.ssh import keys
from jumpd.tunnel.adopt import Adopter, addresses_of

ENDED = Failure(Cause.SHUTDOWN, "The command under `jumpd run` has ended. Start this one inside a run.")
MAX_NOTES = 20


class _Announcer:
    """One outage holds all of a run's tunnels, so the first speaks for the rest."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._notes: set[str] = set()
        # The events that have been announced since the last resume.
        self._events: set[str] = set()

    def __call__(self, text: str, event: str) -> None:
        if event == "resumed":
            news, self._events = bool(self._events), set()
        elif event:
            news = event != "progress" and event not in self._events
            self._events |= {event} if news else set()
        else:
            news = text not in self._notes and len(self._notes) < MAX_NOTES
            self._notes |= {text} if news else set()
        if news:
            self._peer.say("notice", text=printable(text, 2000), event=event)

    def ended(self, record: Record) -> None:
        """A hold that ends in a cut has no resume, and the next one is news again."""
        self._events.discard("waiting")
        if record.held_seconds and not record.ordinary:
            self._events.clear()


async def claim(daemon: Daemon, peer: Peer) -> None:
    """`jumpd run` takes its private daemon, which reports to it and lives no longer than it does."""
    if daemon.mode is not Mode.PRIVATE or daemon.claimed:
        raise CommandError("this daemon is not private")

    def report(record: Record) -> None:
        peer.say("record", json=json.dumps(dataclasses.asdict(record)))

    daemon.claimed, started, ending = True, False, None
    try:
        daemon.tunnels.defaults = peer.options(daemon.config)
        if targets := [text for key in ("capture", "proxy") if (text := peer.request.get(key))]:
            selection = Selection.parse(targets, daemon.config.routes)
            daemon.tunnels.defaults = dataclasses.replace(daemon.tunnels.defaults, selection=selection)
        daemon.tunnels.context = peer.context().unattended()
        key = keys.generate()
        daemon.owner_keys.generated.add(key.public_data)
        announcer = daemon.tunnels.announce = _Announcer(peer)
        daemon.tunnels.tell_person = peer.tell_person
        daemon.tunnels.watchers += [report, announcer.ended]
        if (address := daemon.ssh_address) is None:
            raise CommandError("no local port is free for the SSH listener")
        host_key = keys.public_line(daemon.host_key.public_data)
        proxy = _open_proxy(daemon, peer.request["proxy"]) if peer.request.get("proxy") else {}
        peer.stop_pulse()
        peer.say(
            "done",
            host=address.host,
            port=address.port,
            key=key.export_private_key().decode(),
            certificate=certificate_for(key),
            host_key=host_key,
            **proxy,
        )
        started = True
        ending = await peer.next()
    finally:
        # This goes on even if `jumpd run` has been killed, since its command may have written all the same.
        daemon.tunnels.refusal = ENDED
        if started:
            daemon.tasks.spawn(_finish(daemon, peer, failed=not ending or bool(ending.get("failed"))))
        else:
            daemon.stop()
    await peer.wait_closed()


async def _finish(daemon: Daemon, peer: Peer, *, failed: bool) -> None:
    peer.start_pulse()
    try:
        bypasses = list(daemon.proxy.bypasses) if daemon.proxy else []
        whole = await last_bytes.deliver(daemon.tunnels, bypasses, peer.notify, failed=failed)
        peer.say("delivered" if whole else "undelivered")
    finally:
        daemon.stop(drain=False)


def _open_proxy(daemon: Daemon, targets: str) -> dict[str, str]:
    try:
        selection = Selection.parse([targets], daemon.config.routes)
    except ValueError as error:
        raise CommandError(f"--proxy: {error}", 2) from None
    credentials = Credentials("jumpd", secrets.token_hex(16))
    address = daemon.open_run_proxy(ProxyListener(daemon.tunnels, credentials, selection))
    if address is None:
        raise CommandError("no local port is free for the proxy")
    return {"proxy": str(address), "proxy_login": ":".join(credentials)}


async def capture(daemon: Daemon, peer: Peer) -> None:
    """One connection of a command under `--capture`."""
    await captured.serve(daemon.tunnels, peer)


async def fate(daemon: Daemon, peer: Peer) -> None:
    """Tells a stand-in what is to become of an ssh whose host has no bastion that jumpd could take over."""
    config, defaults, host = daemon.config, daemon.tunnels.defaults, SshHost.read(peer.request)
    options = dataclasses.replace(peer.options(), own=SshWay.of(host, peer.context().env))
    target = Address(host.host.lower(), int(host.port))
    if defaults.via and not defaults.selection:
        # A public host, such as a forge, is reached without the bastion, which may have no way there.
        addresses = [as_ip(one.host) for one in await addresses_of(target)]
        if addresses and all(ip and ip.is_global for ip in addresses):
            defaults = dataclasses.replace(defaults, via=None)
    if not why_left(config, defaults, options):
        peer.say("done", fate="taken")
        return
    proxied = defaults.selection and (host.jump or host.command)
    carried = proxied or await Adopter(daemon.tunnels, daemon.resolver, daemon.pool).captured(target)
    peer.say("done", fate="carried" if carried else "left")
