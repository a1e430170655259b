"""The control socket: one request to a connection, and only from the owner."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

from jumpd import __version__
from jumpd.control import messages, paths
from jumpd.control.client import CommandError
from jumpd.control.messages import Message
from jumpd.core.causes import Cause, Failure
from jumpd.core.text import printable
from jumpd.listeners.peer import Peer
from jumpd.net.tasks import Tasks, first
from jumpd.report.log import log, warn_once
from jumpd.tunnel.scope import Scope

REQUEST_WITHIN = 20.0
GOODBYE = 10.0


Handler = Callable[[Peer], Awaitable[None]]


class ControlListener:
    def __init__(self, scope: Scope, hello: Message, dispatch: Handler) -> None:
        self._scope, self._hello, self._dispatch = scope, hello, dispatch
        self._silent = 0
        self.tasks = Tasks()

    def serve(self, sock: socket.socket) -> None:
        limit = self._scope.config().limits.unauthenticated
        if (uid := messages.peer_uid(sock)) != os.geteuid():
            warn_once("user_refused", f"user {uid} tried the control socket, which only its owner may use")
            self.refuse(sock, Failure(Cause.DENIED, "This daemon serves only the user who runs it."))
        elif self._silent >= limit:
            what = f"{limit} commands have yet to send a request. Try again, or raise limits.unauthenticated."
            self.refuse(sock, Failure(Cause.OVERLOADED, what))
        else:
            self._silent += 1
            self.tasks.spawn(self._converse(Peer(sock)))

    def take_on(self, sock: socket.socket, request: Message) -> None:
        """Serve a command whose request another daemon has read."""
        peer = Peer(sock)
        peer.request = request
        self.tasks.spawn(self._converse(peer))

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._scope.turn_away(failure)
        # Closed at once: an unread request holds copies of the client's descriptors.
        with sock, contextlib.suppress(OSError):
            sock.send(
                messages.encode(
                    {"kind": "error", "status": "1", "text": f"[{failure.cause}] {failure.message}"}
                )
            )

    async def _converse(self, peer: Peer) -> None:
        try:
            peer.request = peer.request or await self._request(peer)
            self._check(peer.request)
            peer.start_pulse()
            await first(self._dispatch(peer), peer.wait_closed())  # type: ignore[arg-type]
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
                async with self._scope.clock.timeout(REQUEST_WITHIN):
                    while (message := await peer.next()) and message.get("op") == "hello":
                        peer.say("hello", **self._hello)
                    request = message
        finally:
            self._silent -= 1
        if request is None:
            raise CommandError(
                f"the request did not reach the daemon within {REQUEST_WITHIN:.0f} s; try again"
            )
        return request

    def _check(self, request: Message) -> None:
        config = self._scope.config()
        if request.get("version") != __version__ and request.get("op") not in messages.ANY_VERSION:
            theirs = printable(request.get("version", "unknown"), 40)
            raise CommandError(
                f"this command is version {theirs} and the daemon is {__version__}; use the same installation"
            )
        if request.get("config") and not paths.same_file(request["config"], config.path):
            named = printable(request["config"])
            raise CommandError(
                f"the daemon on this socket serves {config.path}, not {named}; unset JUMPD_SOCKET", 2
            )
