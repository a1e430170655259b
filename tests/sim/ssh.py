"""A stand-in for SSH, with its channels, windows and keepalives but no cryptography. Both ends are here."""

import asyncio
import errno
import os
import struct

from jumpd.core.address import as_ip
from jumpd.core.causes import Cause, Failure, connect_failure
from jumpd.net.multiplexer import Channel, Multiplexer
from jumpd.net.signal import Signal
from jumpd.ssh.session import ChannelRefused

from .tcp import Process

LOGIN, PING, PONG, OPEN, CONFIRM, REFUSE, DATA, GRANT, EOF, CLOSE = range(10)
LOGIN_ROUND_TRIPS = 5
DENIED = b"denied"
_HEADER = struct.Struct(">BII")


class SimChannel(Channel):
    def __init__(self, connection, number):
        super().__init__(connection)
        self.number, self.connection = number, connection
        self._credit, self._kept, self._eof_sent, self._close_sent = 0, b"", False, False
        self._allowed = self.window
        connection.numbered[number] = self

    def confirm(self, window):
        self._confirmed = True
        self.granted(window)

    def granted(self, count):
        self._credit += count
        self._send_data([], 0)
        self.connection.queue(self)

    def take(self, data):
        self._allowed -= len(data)
        assert self._allowed >= 0, "data beyond the window"
        self._received(data)

    def _send_data(self, pieces, size):
        data = self._kept + b"".join(pieces)
        data, self._kept = data[: self._credit], data[self._credit :]
        self._credit, self._out_of_window = self._credit - len(data), bool(self._kept)
        if data:
            self.connection.send(DATA, self.number, data)

    def _send_eof(self):
        if not self._eof_sent:
            self._eof_sent = True
            self.connection.send(EOF, self.number)

    def _send_close(self):
        if not self._close_sent:
            self._close_sent = True
            self.connection.send(CLOSE, self.number)

    def _send_grant(self, count):
        assert count > 0
        self._allowed += count
        self.connection.send(GRANT, self.number, b"%d" % count)

    def _release(self):
        if self._confirmed:
            self._send_close()
        super()._release()
        self.connection.numbered.pop(self.number, None)


class Connection(Multiplexer):
    def __init__(self, stream):
        super().__init__(stream)
        self.numbered, self._buffer, self.blocked = {}, bytearray(), False

    def send(self, kind, number=0, payload=b""):
        self.write(_HEADER.pack(kind, number, len(payload)) + payload)

    def data(self, data):
        self.meter.arrived(len(data))
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size and not (self.stream.is_closed or self.blocked):
            kind, number, size = _HEADER.unpack_from(buffer)
            if len(buffer) < (end := _HEADER.size + size):
                break
            payload = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            if kind < DATA:
                self.control(kind, number, payload)
            elif channel := self.numbered.get(number):
                if kind == DATA:
                    channel.take(payload)
                elif kind == GRANT:
                    channel.granted(int(payload))
                else:
                    channel._ended() if kind == EOF else channel.abort()
        self.writable()

    def eof(self):
        self.stream.abort()


class Session(Connection):
    """jumpd's end."""

    agent_key, software = None, "SSH-2.0-OpenSSH_sim"
    used_ticket, by_ssh, worn_out = False, "", False

    def __init__(self, stream, hop):
        super().__init__(stream)
        self.transport, self._hop = self, hop
        self.on_lost, self.moved, self.steps = lambda reason: None, Signal(), 0
        self._pings, self._opening, self._count = {}, {}, 0
        stream.attach(self)

    def control(self, kind, number, payload):
        if kind == LOGIN:
            self.host_key, self.steps = payload, self.steps + 1
            self.moved.fire()
        elif kind == PONG:
            self._pings.pop(number)()
        else:
            if kind == CONFIRM and number in self.numbered:
                self.numbered[number].confirm(int(payload))
            self._opening.pop(number).set_result(None if kind == CONFIRM else payload.decode())

    def closed(self):
        self.moved.fire()
        self.on_lost(None)
        while self._opening:
            self._opening.popitem()[1].set_result("the connection closed")

    def ping(self, answered):
        self._count += 1
        self._pings[self._count] = answered
        self.send(PING, self._count)

    def disconnect(self, reason):
        self.close_stream()

    async def _open(self, what):
        self._count += 1
        channel = SimChannel(self, self._count)
        refusal = "the connection closed"
        if not self.stream.is_closed:
            answer = self._opening[self._count] = asyncio.Future()
            self.send(OPEN, self._count, f"{channel.window} {what}".encode())
            refusal = await answer
        if refusal:
            channel.abort()
        return channel, refusal

    async def ping_by_channel(self):
        await self._open("unknown")
        return not self.stream.is_closed

    async def open_tcp(self, target):
        channel, refusal = await self._open(f"tcp {target.host} {target.port}")
        if refusal:
            raise connect_failure(target, refusal, str(self._hop))
        return channel

    async def open_unix(self, path):
        channel, refusal = await self._open(f"unix {path}")
        if refusal:
            raise ChannelRefused
        return channel

    async def execute(self, command):
        channel, refusal = await self._open("exec")
        if refusal and not self.stream.is_closed:
            raise ChannelRefused
        return channel


class Client:
    """What the dialer uses in place of `SshClient`."""

    def __init__(self, network, clock):
        self._network, self._clock = network, clock

    async def prepare(self, chain, context, prompter, step):
        return _Login(chain[-1], self._clock)

    def start_proxy(self, hop, context):
        return self._network.through_proxy(hop.address)


class _Login:
    marks, answered, needed_person, needed_touch = frozenset({b"key"}), False, False, False
    by_ssh, dials_itself = "", False

    def __init__(self, hop, clock):
        self._hop, self._clock = hop, clock

    def offers(self, key):
        return False

    def postpone(self, seconds):
        self._deadline += seconds

    async def run(self, stream, timeout, key_exchanged):
        session = Session(stream, self._hop)
        for step in range(1, LOGIN_ROUND_TRIPS + 1):
            session.send(LOGIN, step)
            self._deadline = self._clock.now() + timeout
            while session.steps < step and not stream.is_closed and self._clock.now() < self._deadline:
                await self._clock.wait(session.moved, until=self._deadline)
            if session.steps < step:
                what = f"{self._hop} did not finish the login."
                raise stream.failure or Failure(Cause.BASTION_UNREACHABLE, what, retryable=True)
            if step == 2:
                key_exchanged()
        if session.host_key == DENIED:
            raise Failure(Cause.AUTH_FAILED, f"{self._hop} refused the key.", retryable=True)
        return session


class Sshd:
    def __init__(self, host, start_helper):
        self.host, self.start_helper, self.process = host, start_helper, None
        self.answers_keepalives, self.login_pause = True, 0.0
        # How many more connections it drops unread, as past MaxStartups.
        self.drops = 0
        self.host_key = host.address.encode()
        # The kind of channel that it refuses, if any: "exec" or "unix".
        self.forbids = None
        # It refuses every login until this time.
        self.has_key_at = 0.0
        # How long the lookup of a name takes on its host.
        self.lookup = 0.0
        self.unix_sockets, self.logins, self.refusals = {}, [], 0
        # When it took each connection that has not logged in. fail2ban counts those.
        self.mute = {}
        self.start()

    def start(self):
        self.process = Process()
        self.host.listeners[22] = self.process, self._accept

    def kill(self, *, quietly=False):
        self.host.listeners.pop(22, None)
        self.process.kill(quietly=quietly)
        for connection in self.process.__dict__.get("connections", ()):
            connection.closed()

    def _accept(self, sock):
        if self.drops:
            self.drops -= 1
            sock.close()
        else:
            self.process.__dict__.setdefault("connections", []).append(_Server(self, sock))


class _Server(Connection):
    def __init__(self, sshd, sock):
        super().__init__(sock)
        self._sshd, self._process, self._sockets = sshd, sshd.process, []
        sshd.mute[self], sock.send_buffer = sshd.host.loop.real, 256 * 1024
        sock.keep_alive_by_default()
        sock.attach(self)

    def write(self, data):
        if self._process.frozen:
            self._process.on_thaw.append(lambda: self.write(data))
        else:
            super().write(data)

    def _has_room(self):
        return not (self.stream.full or self._process.frozen or self.blocked)

    def closed(self):
        self.fail_channels(None)
        for sock in self._sockets:  # The session's process exits, which ends its connects.
            if not sock.established:
                sock.destroy(reset=False)

    def control(self, kind, number, payload):
        sshd = self._sshd
        if kind == LOGIN:
            last = number == LOGIN_ROUND_TRIPS
            denied = last and sshd.host.loop.real < sshd.has_key_at
            if last and not denied:
                sshd.logins.append(sshd.host.loop.real)
                del sshd.mute[self]
            sshd.refusals += denied
            sshd.host.later(
                sshd.login_pause, lambda: self.send(LOGIN, 0, DENIED if denied else sshd.host_key)
            )
        elif kind == PING and sshd.answers_keepalives:
            self.send(PONG, number)
        elif kind == OPEN:
            window, what, *where = payload.decode().split()
            if what == "tcp" and not as_ip(where[0]):
                self._look_up(lambda: self._open(number, int(window), what, where))
            else:
                self._open(number, int(window), what, where)

    def _look_up(self, then):
        """sshd resolves with a blocking call, so this connection stands still meanwhile."""

        def found():
            if self._process.frozen:
                self._process.on_thaw.append(found)
            elif not self.stream.is_closed:
                self.blocked = False
                then()
                self.data(b"")

        self.blocked = True
        self._sshd.host.later(self._sshd.lookup, found)

    def _open(self, number, window, what, where):
        def confirm():
            channel = SimChannel(self, number)
            self.send(CONFIRM, number, b"%d" % channel.window)
            channel.confirm(window)
            return channel

        def connected(error):
            if error:
                self.send(REFUSE, number, os.strerror(error).encode())
            else:
                splice(confirm(), sock)

        sshd = self._sshd
        if what == sshd.forbids:
            self.send(REFUSE, number, b"administratively prohibited")
        elif what == "exec":
            sshd.start_helper(sshd, confirm())
        elif what == "unix" and where[0] in sshd.unix_sockets:
            sshd.unix_sockets[where[0]](confirm())
        elif what == "tcp" and where[0] in sshd.host.routes:
            sock = sshd.host.connect(where[0], int(where[1]), self._process, connected)
            self._sockets.append(sock)
        else:
            connected(errno.ECONNREFUSED)


class _Copier:
    def __init__(self, source, sink):
        self._source, self._sink = source, sink

    def data(self, data):
        self._sink.write(data)
        if self._sink.full:
            self._source.pause()

    def eof(self):
        self._sink.write_eof()
        if self._sink.at_eof:
            self._sink.close()
            self._source.close()

    def closed(self):
        """sshd reports a reset as a plain EOF."""
        self._sink.write_eof()
        self._sink.close()

    def writable(self):
        self._sink.resume()


def splice(one, other):
    one.attach(_Copier(one, other))
    other.attach(_Copier(other, one))
