"""The proxy's port. `listen.proxy` serves its owner, and a run's proxy whoever has the run's password."""

import asyncio
import socket
from dataclasses import replace

from jumpd.core.address import Address, as_reached
from jumpd.core.causes import NOT_CONNECTED, Cause, Failure, Record
from jumpd.core.selection import Selection
from jumpd.listeners.owner_only import Check, owner_only
from jumpd.listeners.proxy import bypass, socks
from jumpd.listeners.proxy.handshake import ProxyHandshake, ProxyLogin
from jumpd.listeners.proxy.http import Http
from jumpd.listeners.proxy.stream import ProxyStream
from jumpd.net import programs, tcp
from jumpd.net.tasks import Tasks
from jumpd.ssh.context import Invocation
from jumpd.tunnel.request import Client, Request
from jumpd.tunnel.scope import Scope

HANDSHAKE_WITHIN = 10.0
_PATIENCE = ("dead_after", "resume")


class ProxyListener:
    def __init__(
        self, scope: Scope, credentials: ProxyLogin | None = None, selection: Selection | None = None
    ) -> None:
        """With no `selection`, every connection is a tunnel."""
        self._scope, self._credentials, self._selection = scope, credentials, selection
        # The clients that have yet to name a target, oldest first.
        self._greeting: dict[ProxyStream, None] = {}
        self.bypasses: set[bypass.Bypass] = set()
        self._tasks, self._invocation = Tasks(), Invocation(lasting=True)

    def serve(self, sock: socket.socket, unread: bytes = b"", unsent: bytes = b"") -> None:
        rule = "this proxy serves only its owner. Run a jumpd of your own"
        admit = None if self._credentials else owner_only(sock, rule)
        if len(self._greeting) >= self._scope.config().limits.unauthenticated:
            # The oldest goes, so that idlers can't lock the owner out.
            oldest = next(iter(self._greeting))
            del self._greeting[oldest]
            oldest.abort()
        stream = ProxyStream(sock)
        stream.on_elsewhere = self.serve
        stream.reply(unsent)
        stream.take_unread(unread)
        self._greeting[stream] = None
        self._tasks.spawn(self._converse(stream, admit))

    @property
    def busy(self) -> bool:
        return len(self._tasks) > 0

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._scope.turn_away(failure)
        tcp.reset(sock)

    async def close(self) -> None:
        for stream in list(self._greeting):
            stream.abort()
        await self._tasks.close()

    async def _converse(self, stream: ProxyStream, admit: Check | None) -> None:
        try:
            async with self._scope.clock.timeout(HANDSHAKE_WITHIN):
                handshake = await self._handshake(stream)
        except TimeoutError:
            handshake = None
        finally:
            self._greeting.pop(stream, None)
        if handshake is None:
            stream.abort()
        elif handshake.target is None:
            stream.turn_away(b"")
        else:
            target = as_reached(handshake.target)
            if self._selection is None or self._selection.takes(target):
                self._tunnel(stream, handshake, target, admit)
            else:
                await self._bypass(stream, handshake, target, self._selection)

    async def _handshake(self, stream: ProxyStream) -> ProxyHandshake | None:
        """None if the client left first."""
        changed = asyncio.Event()
        stream.on_change = changed.set
        handshake: ProxyHandshake | None = None
        while not (handshake and (handshake.target or handshake.refusal)):
            if not stream.inbox:
                if stream.at_eof or stream.is_closed:
                    return None
                changed.clear()
                await changed.wait()
                continue
            is_socks = stream.inbox[0] in (socks.VERSION, socks.OLD_VERSION)
            handshake = handshake or (socks.Socks if is_socks else Http)(self._credentials)
            stream.reply(handshake.feed(bytes(stream.inbox)))
            stream.inbox[:] = handshake.early
            if not handshake.target:
                stream.resume()
        stream.on_change = None
        stream.exchange = handshake.exchange if isinstance(handshake, Http) else None
        return handshake

    def _tunnel(
        self, stream: ProxyStream, handshake: ProxyHandshake, target: Address, admit: Check | None = None
    ) -> None:
        context = replace(self._scope.context, invocation=self._invocation)
        request = Request(*target, "proxy", context=context, or_direct=self._selection is not None)
        client = _Proxied(stream, handshake)
        client.admit = admit
        self._scope.start(request, client)

    async def _bypass(
        self, stream: ProxyStream, handshake: ProxyHandshake, target: Address, selection: Selection
    ) -> None:
        limit = self._scope.config().limits.tunnels
        try:
            if len(self._tasks) - len(self._greeting) > limit:
                what = f"The proxy is at its limit of {limit} direct connections."
                raise Failure(Cause.OVERLOADED, f"{what} Close some, or raise limits.tunnels.")
            candidates = await bypass.resolve(target)
            # As under capture, a name that this machine resolves is taken if its address is.
            addresses = (Address(where[0], target.port) for _, where in candidates)
            if not selection.excepts(target) and (taken := next(filter(selection.takes, addresses), None)):
                self._tunnel(stream, handshake, taken)
                return
            server = await bypass.connect(target, candidates)
        except Failure as failure:
            reply = handshake.failure(failure.cause, f"jumpd: [{failure.cause}] {failure.message}")
            # To `until curl localhost:8080`, any response would mean that the server is up.
            stream.abort() if stream.exchange and failure.cause in NOT_CONNECTED else stream.turn_away(reply)
            return
        stream.reply(handshake.success())
        settings = self._scope.config().supervise
        patience = max(self._scope.defaults.overrides.get(key, getattr(settings, key)) for key in _PATIENCE)
        self.bypasses.add(one := bypass.Bypass(stream, server, patience, self._scope.clock))
        try:
            await one.run()
        finally:
            self.bypasses.remove(one)


class _Proxied(Client):
    stream: ProxyStream
    stderr_hidden = False

    def __init__(self, stream: ProxyStream, handshake: ProxyHandshake) -> None:
        super().__init__(stream)
        self._handshake, self.lookup = handshake, programs.behind_tcp(stream.sock)
        self._is_open = False

    def opened(self) -> None:
        self._is_open = True
        self.stream.reply(self._handshake.success())

    async def conclude(self, record: Record) -> None:
        if self._is_open:
            await super().conclude(record)
        else:
            self.stream.turn_away(self._handshake.failure(record.cause, record.sentence()))
