"""The control socket: one request to a connection, and only from the owner."""

import asyncio
import contextlib
import fcntl
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Mapping

from jumpd import __version__
from jumpd.config.load import tunnel_options
from jumpd.config.schema import Config
from jumpd.control import messages, paths
from jumpd.control.client import CommandError
from jumpd.control.messages import Message, is_stream
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.text import printable
from jumpd.net import programs, sockets
from jumpd.net.descriptors import DescriptorStream
from jumpd.net.nonblocking import close_shared
from jumpd.net.tasks import Tasks, first
from jumpd.report.log import log, warn_once
from jumpd.routing.own_way import OwnWay
from jumpd.routing.plan import named_plan
from jumpd.ssh.context import DialContext
from jumpd.ssh.keyring import Keyring
from jumpd.tunnel.adopt import Adopter, LeftToSsh
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Client, Request, TunnelOptions

REQUEST_WITHIN = 20.0
GOODBYE = 10.0
MAX_UNREAD = 8


class Peer(DescriptorStream):
    """One command's connection. It reads its own messages, and the descriptors that come with them."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        super().__init__(sock.fileno(), sock.fileno())
        self.descriptors: list[int] = []
        self.request: Message = {}
        self._buffer = bytearray()
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._pulse: asyncio.TimerHandle | None = None
        self._prompting = asyncio.Lock()
        self._prompts = 0
        self._if_nobody: deque[Callable[[], None] | None] = deque()

    def _receive(self) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self._sock, 1 << 16, 2)
        for fd in descriptors:
            os.set_inheritable(fd, False)
        self.descriptors += descriptors
        return data

    def _arrived(self, data: bytes) -> None:
        self._buffer += data
        try:
            while message := messages.take(self._buffer, messages.MAX_REQUEST):
                if "person" in message and self._if_nobody:
                    if (fall_back := self._if_nobody.popleft()) and not message["person"]:
                        fall_back()
                else:
                    self._messages.put_nowait(message)
        except ValueError:
            self.abort()
        if self._messages.qsize() > MAX_UNREAD or len(self.descriptors) > 2:
            self.abort()

    def _ended(self) -> None:
        self.abort()

    def _release(self) -> None:
        self._unwatch()
        self._sock.close()
        self._messages.put_nowait(None)
        self.stop_pulse()
        while self.descriptors:
            close_shared(self.descriptors.pop())

    async def next(self) -> Message | None:
        """None when the command has gone."""
        return None if self.is_closed else await self._messages.get()

    def say(self, kind: str, **fields: object) -> None:
        self.write(messages.encode({"kind": kind} | {key: str(value) for key, value in fields.items()}))
        if self.unsent > messages.MAX_REPLY:
            self.abort()

    def start_pulse(self) -> None:
        """Show that the daemon is at work, for as long as the command waits with a deadline."""

        def beat() -> None:
            self.say("pending")
            self.start_pulse()

        if not self.is_closed:
            self._pulse = self._loop.call_later(messages.HEARTBEAT, beat)

    def stop_pulse(self) -> None:
        if self._pulse:
            self._pulse.cancel()

    def notify(self, text: str) -> None:
        self.say("notice", text=printable(text, 2000))

    def tell_person(self, text: str, event: str, if_nobody: Callable[[], None] | None) -> None:
        """Show a notice if someone is typing into a remote shell there. Otherwise call `if_nobody`."""
        if self.request.get("terminal") and not self.is_closed:
            self._if_nobody.append(if_nobody)
            self.say("for_person", text=printable(text, 2000), event=event)
        elif if_nobody:
            if_nobody()

    async def _ask(self, prompt: str, echo: bool) -> str | None:
        """One prompt at a time, and numbered: what was typed for one host must never reach another."""
        async with self._prompting:
            self._prompts += 1
            number = str(self._prompts)
            self.say("prompt", text=prompt, echo="1" if echo else "", number=number)
            try:
                while (reply := await self.next()) and reply.get("number") != number:
                    pass
            except asyncio.CancelledError:
                self.say("withdrawn")
                raise
            return (reply or {}).get("answer")

    def context(self, *, force: bool = False) -> DialContext:
        env = {key[4:]: self.request.pop(key) for key in list(self.request) if key.startswith("env.")}
        ask = self._ask if self.request.get("terminal") else None
        return DialContext(env, self.request.get("cwd"), ask, self.notify, force, warn=self.notify)

    def starter(self) -> programs.Lookup | None:
        """The program that ran the command."""
        return None if self.is_closed else programs.behind_command(self._sock)

    def options(self, config: Config | None = None) -> TunnelOptions:
        """With a config, a malformed route is refused now, and not at each tunnel."""
        if config and "via" in self.request:
            named_plan(config, self.request["via"])
        try:
            return TunnelOptions(self.request.get("via"), tunnel_options(self.request))
        except ValueError as error:
            raise CommandError(printable(str(error)), 2) from None


Handler = Callable[[Peer], Awaitable[None]]


class ControlListener:
    def __init__(
        self, tunnels: Tunnels, keyring: Keyring, adopter: Adopter, handlers: Mapping[str, Handler]
    ) -> None:
        self._tunnels, self._keyring, self._adopter = tunnels, keyring, adopter
        self._handlers = {**handlers, "connect": self._connect}
        self._silent = 0
        self.tasks = Tasks()

    def serve(self, sock: socket.socket) -> None:
        limit = self._tunnels.config().limits.unauthenticated
        if (uid := messages.peer_uid(sock)) != os.geteuid():
            warn_once("user_refused", f"user {uid} tried the control socket, which only its owner may use")
            self.refuse(sock, Failure(Cause.DENIED, "This daemon serves only the user who runs it."))
        elif self._silent >= limit:
            what = f"{limit} commands have yet to send a request. Try again, or raise limits.unauthenticated."
            self.refuse(sock, Failure(Cause.OVERLOADED, what))
        else:
            self._silent += 1
            self.tasks.spawn(self._converse(Peer(sock)))

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._tunnels.turn_away(failure)
        # Closed at once: an unread request holds copies of the client's descriptors.
        with sock, contextlib.suppress(OSError):
            sock.send(
                messages.encode(
                    {"kind": "error", "status": "1", "text": f"[{failure.cause}] {failure.message}"}
                )
            )

    async def _converse(self, peer: Peer) -> None:
        try:
            peer.request = await self._request(peer)
            handler = self._handler(peer.request)
            peer.start_pulse()
            await first(handler(peer), peer.wait_closed())  # type: ignore[arg-type]
        except CommandError as error:
            peer.say("error", status=error.status, text=error)
        except Exception as error:
            if not isinstance(error, Failure):
                log.error("command_crashed", op=peer.request.get("op"), exc_info=error)
                error = Failure.internal(error)
            status = 2 if error.cause is Cause.BAD_REQUEST else 1
            peer.say("error", status=status, text=f"[{error.cause}] {error.message}")
        finally:
            peer.close()
            if not peer.is_closed:
                asyncio.get_running_loop().call_later(GOODBYE, peer.abort)

    async def _request(self, peer: Peer) -> Message:
        """The deadline is on the daemon's clock: a request must not expire while we are the slow one."""
        request = None
        try:
            with contextlib.suppress(TimeoutError):
                async with self._tunnels.clock.timeout(REQUEST_WITHIN):
                    request = await peer.next()
        finally:
            self._silent -= 1
        if request is None:
            raise CommandError(
                f"the request did not reach the daemon within {REQUEST_WITHIN:.0f} s; try again"
            )
        return request

    def _handler(self, request: Message) -> Handler:
        op, config = request.get("op", ""), self._tunnels.config()
        # `stop` must work across any two versions, since it is the cure.
        if op != "stop" and (request.get("protocol") not in messages.PROTOCOLS or op not in self._handlers):
            theirs = printable(request.get("version", "unknown"), 40)
            raise CommandError(
                f"this command is version {theirs} and the daemon is {__version__}; restart it, "
                "with `jumpd stop` or your service manager"
            )
        if request.get("config") and not paths.same_file(request["config"], config.path):
            named = printable(request["config"])
            raise CommandError(
                f"the daemon on this socket serves {config.path}, not {named}; unset JUMPD_SOCKET", 2
            )
        return self._handlers[op]

    async def _connect(self, peer: Peer) -> None:
        options, context = peer.options(), peer.context()
        if len(peer.descriptors) < 2:  # The kernel drops those that we have no room for.
            self._tunnels.turn_away(failure := sockets.out_of_descriptors())
            raise failure
        source, sink = peer.descriptors
        modes = [fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE for fd in (source, sink)]
        if not (is_stream(source) and is_stream(sink)) or modes[0] == os.O_WRONLY or modes[1] == os.O_RDONLY:
            raise CommandError("stdin must be a pipe or socket to read, and stdout one to write", 2)
        self._keyring.note_agent(context)
        host, port = peer.request.get("host", ""), peer.request.get("port", "")
        request = Request(host, port, "connect", options, context)
        if "port_assumed" in peer.request:
            await self._adopter.resolver.check_assumed_port(host, context)
        if "adopt" in peer.request:
            try:
                request = await self._adopter.adopt(request, OwnWay.read(peer.request, context.env))
            except LeftToSsh as reason:
                peer.say("left", text=printable(str(reason), 2000))
                return
        if peer.is_closed:  # Its descriptors have gone with it.
            return
        peer.descriptors = []
        client = _Connect(peer, DescriptorStream(source, sink))
        self._tunnels.start(request, client)
        await client.done.wait()


class _Connect(Client):
    """`jumpd connect` keeps copies of the descriptors, so its client sees EOF only after the cause."""

    stream: DescriptorStream

    def __init__(self, peer: Peer, stream: DescriptorStream) -> None:
        super().__init__(stream)
        self._peer, self.lookup = peer, peer.starter()
        self._leaves_when_open = "fdpass" in peer.request
        self.stderr_hidden = "muffled" in peer.request
        self.done = asyncio.Event()
        self.tell_person = peer.tell_person
        stream.on_eof_written = lambda: peer.say("eof")
        peer.on_close.append(stream.hang_up)

    def opened(self) -> None:
        if self._leaves_when_open:
            self.stderr_hidden = True
            self._peer.on_close.remove(self.stream.hang_up)
        self._peer.stop_pulse()
        self._peer.say("open")

    def notice(self, text: str, *, event: str = "") -> None:
        if event != "progress" or "progress" in self._peer.request:
            self._peer.say("notice", text=printable(text, 2000), event=event)

    async def conclude(self, record: Record) -> None:
        await super().conclude(record)
        status = 0 if record.ordinary else 2 if record.cause == Cause.BAD_REQUEST else 1
        self._peer.say("end", status=status, text="" if record.ordinary else record.sentence())
        self.done.set()
