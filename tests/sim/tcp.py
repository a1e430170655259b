"""Hosts, the lines between them, and enough of TCP to go wrong as the real one does.

It has a congestion window, a receive window, fast retransmission, keepalives and resets. Above all it
has a retransmission timer that doubles, on both sides.
"""

import errno
import math
from collections import deque

from jumpd.core.tcpwatch import TcpSample
from jumpd.net.stream import Stream, TcpCounters

HEADER = 60
LONGEST_RTO = 120.0
RETRIES = 15
KEEPALIVE_AFTER, KEEPALIVE_GAP = 7200.0, 75.0
KEEPALIVE_GIVES_UP = KEEPALIVE_AFTER + 9 * KEEPALIVE_GAP
# How long a host asks its network for a neighbour before it says that there is no route.
ARP_GIVES_UP = 3.0


class Line:
    """One direction: a rate, a bounded queue in front of it, and a delay."""

    def __init__(self, loop, delay, rate=100e6):
        self.loop, self.delay, self.rate = loop, delay, rate
        # Packets of over this size are dropped. Zero drops all.
        self.mtu = math.inf
        # Says whether the next packet is lost by chance.
        self.loses = None
        # While it drops all, the sender's network says that there is no route to the host.
        self.unreachable = False
        self._free_at = 0.0

    @property
    def segment(self):
        """Fast lines move data in larger pieces, as offloading does, which saves events."""
        return int(min(max(self.rate * 0.02, 4096), 32768))

    def send(self, size, deliver, *args):
        if self.loses and self.loses():
            return
        now = self.loop.real
        queued = max(0.0, self._free_at - now)
        if size <= self.mtu and queued * self.rate <= max(32768, self.rate * 0.2, 2 * self.rate * self.delay):
            self._free_at = now + queued + size / self.rate
            self.loop.later(self._free_at - now + self.delay, deliver, *args)


class Process:
    """Something that owns sockets. While it is frozen, its kernel still acknowledges."""

    def __init__(self):
        self.frozen = False
        self.sockets = {}
        self.on_thaw = deque()

    def thaw(self):
        self.frozen = False
        while self.on_thaw:
            self.on_thaw.popleft()()
        for sock in list(self.sockets):
            sock.deliver()

    def kill(self, *, quietly=False):
        self.on_thaw.clear()
        self.frozen = True
        for sock in list(self.sockets):
            sock.destroy(reset=not quietly)


class Host:
    def __init__(self, loop, address):
        self.loop, self.address = loop, address
        self.up = True
        # It rises when the host gets a new address, and packets for the old one then vanish.
        self.epoch = 0
        self.listeners = {}
        # For each address: the line out, the line back, and the host there.
        self.routes = {}
        self.on_syn = lambda source, port: True
        # When it began each connection, and to which address.
        self.dials = []
        # When its TCP first gave a connection up for silence.
        self.gave_up = math.inf

    def later(self, delay, callback):
        self.loop.later(delay, callback)

    def link_to(self, other, out, back):
        self.routes[other.address] = out, back, other

    def connect(self, address, port, process, done):
        """`done` gets an errno, or 0."""
        out, back, host = self.routes[address]
        sock = Socket(self, out, process)
        sock.peer_address = host.address
        sock.connecting(done, lambda: out.send(HEADER, host.take_syn, sock, port, back))
        self.dials.append((self.loop.real, host.address))
        if out.unreachable:
            self.later(ARP_GIVES_UP, lambda: out.unreachable and sock.no_route())
        return sock

    def take_syn(self, theirs, port, back):
        if not self.up:
            return
        if theirs.peer is None:
            if not theirs.seen:
                theirs.seen, theirs.admitted = True, self.on_syn((theirs.host.address, theirs.epoch), port)
            if not theirs.admitted or port not in self.listeners:
                back.send(HEADER, theirs.take_reset)
                return
            process, accept = self.listeners[port]
            theirs.peer = ours = Socket(self, back, process)
            ours.peer, ours.on_established = theirs, lambda: accept(ours)
        back.send(HEADER, theirs.take_syn_ack)


class Socket(Stream):
    def __init__(self, host, line, process):
        super().__init__()
        self.host, self.line, self.process, self.loop = host, line, process, host.loop
        self.epoch, self.peer, self.seen = host.epoch, None, False
        process.sockets[self] = None
        self.longest_rto, self.retries, self.send_buffer = LONGEST_RTO, RETRIES, 128 * 1024
        self.blame = lambda error: None
        self.error, self.on_established = 0, None
        # The kernel sizes the receive buffer to the line.
        self._buffer = max(512 * 1024, int(6 * line.rate * line.delay))
        self.established = self._dead = self._fin = self._closing = self._was_full = False
        # Outbound. `_out` starts at `_acked`, and a FIN takes the number after the last byte.
        self._out, self._acked, self._next, self._limit = bytearray(), 0, 0, self._buffer
        self._cwnd, self._threshold, self._recover, self._duplicates = 4 * line.segment, math.inf, 0, 0
        self._rtt, self._timed, self._backoff, self._rto_at, self._timer_at = 0.3, None, 0, math.inf, math.inf
        self.unanswered, self._heard = 0, self.loop.real
        # Inbound.
        self._received, self._early, self._unread, self._unread_size = 0, {}, deque(), 0
        self._syn = self._done = None

    @property
    def _deaf(self):
        return not self.host.up or self.epoch != self.host.epoch

    # Opening.

    def connecting(self, done, syn):
        self._done, self._syn = done, syn
        self._send_syn(1.0)

    def _send_syn(self, pause):
        if self._done and not self._dead:
            if pause > 64:
                self._broke(errno.ETIMEDOUT)
                return
            if not self._deaf:
                self._syn()
            self.host.later(pause, lambda: self._send_syn(2 * pause))

    def no_route(self):
        if self._done and not self._dead:
            self._broke(errno.EHOSTUNREACH)

    def take_syn_ack(self):
        if self._deaf or self.established:
            return
        if self._dead:
            self.line.send(HEADER, self.peer.take_reset)
            return
        done, self._done, self.established = self._done, None, True
        self._send(self._next, b"")
        done(0)
        self._pump()

    def keep_alive(self, gap):
        if not self._dead:
            if self.loop.real - self._heard >= gap and self._next == self._acked:
                self.unanswered += 1
                self._send(self._next, b"", probe=True)
            self.host.later(gap, lambda: self.keep_alive(gap))

    def keep_alive_by_default(self):
        """As sshd's TCPKeepAlive: after two hours of silence, nine probes that are 75 s apart."""
        if self._dead:
            return
        silence = self.loop.real - self._heard
        if silence >= KEEPALIVE_GIVES_UP:
            self.time_out()
            return
        if silence >= KEEPALIVE_AFTER:
            self._send(self._next, b"", probe=True)
        self.host.later(max(KEEPALIVE_GAP, KEEPALIVE_AFTER - silence), self.keep_alive_by_default)

    def time_out(self):
        self.host.gave_up = min(self.host.gave_up, self.loop.real)
        self._broke(errno.ETIMEDOUT)

    # Sending.

    def _send(self, offset, data, fin=False, probe=False):
        if not self._deaf:
            limit = self._received + self._buffer - self._unread_size
            self.line.send(
                len(data) + HEADER, self.peer.take, offset, data, fin, probe, self._received, limit
            )

    def _send_from(self, offset, most):
        start = offset - self._acked
        data = bytes(self._out[start : start + min(most, self.line.segment)])
        fin = self._fin and start + len(data) == len(self._out)
        self._send(offset, data, fin)
        return len(data) + fin

    def _pump(self):
        end = self._acked + len(self._out) + self._fin
        while (
            self.established and self._next < min(end, self._limit) and self._next - self._acked < self._cwnd
        ):
            self._next += self._send_from(self._next, self._limit - self._next)
            self._timed = self._timed or (self._next, self.loop.real)
        if self.established and self._acked < end and self._rto_at == math.inf:
            self._arm()

    def _arm(self):
        rto = min((1.5 * self._rtt + 0.2) * 2**self._backoff, self.longest_rto)
        self._rto_at = self.loop.real + rto
        if self._rto_at < self._timer_at:
            self._set_timer()

    def _set_timer(self):
        at = self._timer_at = self._rto_at
        self.host.later(at - self.loop.real, lambda: self._timer(at))

    def _timer(self, at):
        if at != self._timer_at or self._dead:
            return
        self._timer_at = math.inf
        if self._rto_at > self.loop.real + 1e-6:
            if self._rto_at != math.inf:
                self._set_timer()
            return
        self.unanswered, self._backoff = self.unanswered + 1, min(self._backoff + 1, 30)
        if self.unanswered > self.retries:
            self.time_out()
            return
        if self._next == self._acked:
            self._send(self._next, b"", probe=True)
        else:
            self._lost(self.line.segment)
        self._arm()

    def _lost(self, cwnd):
        self._threshold = max((self._next - self._acked) // 2, 2 * self.line.segment)
        self._cwnd, self._recover, self._timed = min(cwnd, self._threshold), self._next, None
        self._resend()

    def _resend(self):
        self._send_from(self._acked, self._next - self._acked)

    # Receiving.

    def take(self, offset, data, fin, probe, acked, limit):
        if self._deaf:
            return
        if self._dead:
            if data or fin or probe:
                self.line.send(HEADER, self.peer.take_reset)
            return
        self._heard = self.loop.real
        if self._next == self._acked:
            self.unanswered = 0
        if not self.established:
            if self._done:
                return
            self.established = True
            self._when_running(self.on_established)
        self._take_ack(acked, limit, duplicate=not (data or fin or probe))
        if data or fin:
            self._take_data(offset, data, fin)
        if data or fin or probe:
            self._send(self._next, b"")
        self.deliver()

    def _take_ack(self, acked, limit, duplicate):
        opened, self._limit = limit > self._limit, max(self._limit, limit)
        if acked > self._acked:
            count, segment = acked - self._acked, self.line.segment
            self._fin &= count <= len(self._out)
            del self._out[:count]
            self._acked, self._backoff, self._duplicates, self.unanswered, self._rto_at = (
                acked,
                0,
                0,
                0,
                math.inf,
            )
            if self._timed and acked >= self._timed[0]:
                self._rtt, self._timed = max(self.loop.real - self._timed[1], 0.7 * self._rtt), None
            growth = min(count, segment)
            self._cwnd += growth if self._cwnd < self._threshold else growth * segment // self._cwnd
            self._cwnd = min(self._cwnd, 16 << 20)
            if acked < self._recover:
                self._resend()
        elif duplicate and not opened and self._next > acked:
            self._duplicates += 1
            if self._duplicates == 3 and acked >= self._recover:
                self._lost(math.inf)
        self._pump()
        if self._closing and not (self._out or self._fin):
            self._when_running(self._finished)

    def _take_data(self, offset, data, fin):
        self._early[offset] = max(
            self._early.get(offset, (b"", False)), (data, fin), key=lambda one: len(one[0])
        )
        self._early[offset] = (data, fin) if fin else self._early[offset]
        for start in sorted(self._early):
            if start > self._received:
                break
            data, fin = self._early.pop(start)
            end = start + len(data) + fin
            if end > self._received:
                if fresh := data[self._received - start :]:
                    self._unread.append(fresh)
                    self._unread_size += len(fresh)
                if fin:
                    self._unread.append(None)
                self._received = end

    def _when_running(self, action):
        self.process.on_thaw.append(action) if self.process.frozen else action()

    def deliver(self):
        if self.process.frozen:
            return
        shut = self._unread_size > self._buffer // 2
        while self._unread and not (self._paused or self.is_closed):
            if (data := self._unread.popleft()) is None:
                self._ended()
            else:
                self._unread_size -= len(data)
                self._arrived(data)
        if shut and self._unread_size <= self._buffer // 2 and not self._dead:
            self._send(self._next, b"")
        if self._was_full and not self.unsent:
            self._was_full = False
            self._drained()

    def take_reset(self):
        if not (self._deaf or self._dead):
            self._broke(errno.ECONNREFUSED if self._done else errno.ECONNRESET)

    def _broke(self, number):
        self.error, done, self._done = number, self._done, None
        self.destroy(reset=False)
        if done:
            done(number)
        else:
            self._when_running(lambda: self.abort(self.blame(OSError(number, "simulated"))))

    def destroy(self, *, reset):
        if not self._dead:
            self._dead = True
            self.process.sockets.pop(self, None)
            if reset and self.established and not self._deaf:
                self.line.send(HEADER, self.peer.take_reset)

    # As a Stream.

    @property
    def unsent(self):
        return max(0, len(self._out) - (self._next - self._acked) - self.send_buffer)

    @property
    def full(self):
        return self._was_full

    def write(self, data):
        if not (self._dead or self._closing or self._fin):
            self._out += data
            self._pump()
            self._was_full |= self.unsent > 0

    def write_eof(self):
        if not (self._dead or getattr(self, "_shut", False)):
            self._fin = self._shut = True
            self._pump()

    def close(self):
        self.write_eof()
        self._closing = True
        if self._dead or not (self._out or self._fin):
            self._finished()

    def _finished(self):
        self.destroy(reset=False)
        self._closed(None)

    def _demand_changed(self):
        if not self._paused and self._unread:
            self.host.later(0, self.deliver)

    def _release(self):
        self.destroy(reset=True)

    # As a TcpPath.

    def sample(self):
        return TcpSample(
            self.unanswered, self.loop.real - self._heard, self.unanswered * (self._next > self._acked)
        )

    def counters(self):
        return TcpCounters(self._acked, len(self._out), self.sample(), self._rtt)

    def persist(self, seconds):
        self.longest_rto, self.retries = min(max(1.0, 0.08 * seconds), LONGEST_RTO), math.inf

    async def intercepted(self):
        return False

    def acknowledge_now(self):
        pass

    def moved(self):
        return self.epoch != self.host.epoch
