"""The packet fast path against asyncssh's own: the same input must have the same outcome. No sshd."""

import asyncio
import random
import struct

import pytest
from asyncssh.constants import MSG_CHANNEL_DATA, MSG_CHANNEL_EOF, MSG_IGNORE
from asyncssh.packet import String, UInt32

from jumpd.ssh import fast_path, internals
from tests.ssh.pair import connected

GCM, WINDOW = "aes128-gcm@openssh.com", 1 << 16
SIZES = [1, 2, 5, 6, 7, 16, 100, 1400, 32767, 32768, 32769, 70000]


def plain_send(chan, pieces, _size):
    chan.write(b"".join(pieces))


def plain_feed(conn, data):
    if internals.is_open(conn):
        conn.data_received(data)
    return b""


def both_ways(scenario, *arguments):
    """The outcome with the fast path, which is shown to be asyncssh's outcome too."""
    outcomes = []
    for send, feed in ((fast_path.send_data, fast_path.feed), (plain_send, plain_feed)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fast_path, "send_data", send)
            patch.setattr(fast_path, "feed", feed)
            outcomes.append(asyncio.run(asyncio.wait_for(scenario(*arguments), 30)))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def splits(data, rng):
    """Mostly cuts that land within a length, a first block or a tag."""
    start = 0
    while start < len(data):
        size = rng.choice([1, 3, 4, 5, 15, 16, 17, 40, 1000, 20000, 100000])
        yield data[start : start + size]
        start += size


def count_calls(owner, name):
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *arguments: (calls.append(arguments), original(*arguments))[1])
    return calls


async def conversation(seed, options):
    """Three channels carry data both ways, among other packets and past the ends of their windows."""
    rng, cuts = random.Random(seed), random.Random(seed)
    async with connected(**options) as pair:
        pair.on_read = lambda data: [pair.feed(piece) for piece in splits(data, cuts)]
        channels = [await pair.open_channel(window=WINDOW) for _ in range(3)]
        rekeys = count_calls(pair.client, "_send_kexinit")
        sent = {end: bytearray() for channel in channels for end in channel}
        for _ in range(60):
            near, far = rng.choice(channels)
            up, down = (memoryview(rng.randbytes(rng.choice(SIZES))) for _ in range(2))
            fast_path.send_data(near.chan, [up[:3], up[3:]], len(up))
            far.chan.write(bytes(down))
            sent[far] += up
            sent[near] += down
            if rng.random() < 0.2:
                pair.server.send_debug("between two data packets")
            if rng.random() < 0.5:
                await asyncio.sleep(0.001)
        for end in sent:
            end.chan.write_eof()
        for end in sent:
            await end.ended.wait()
        return [end.at_eof and end.received == data for end, data in sent.items()], bool(rekeys)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cipher": "aes256-gcm@openssh.com", "rekey_bytes": 50_000},
        {"rekey_seconds": 0.01},
        {"cipher": "aes128-ctr", "rekey_bytes": 200_000},
        {"cipher": "chacha20-poly1305@openssh.com"},
        {"compression_algs": ["zlib@openssh.com"]},
    ],
    ids=lambda options: " ".join(map(str, options.values())) or "plain",
)
def test_split_reads_and_rekeys_change_no_byte(options, seed):
    rekeys = any(name.startswith("rekey") for name in options)
    assert both_ways(conversation, seed, options) == ([True] * 6, rekeys)


def test_bulk_data_does_take_the_fast_path_and_is_counted():
    """Otherwise the comparisons here would be of asyncssh with itself."""

    async def scenario():
        async with connected() as pair:
            near, far = await pair.open_channel()
            internals.streamline(pair.server)
            writes, reads = count_calls(near.chan, "write"), count_calls(pair.client, "data_received")
            for _ in range(20):
                fast_path.send_data(near.chan, [memoryview(bytes(1000))], 1000)
                far.chan.write(bytes(1000))
            far.chan.write_eof()
            await near.ended.wait()
            assert (len(near.received), len(writes), len(reads)) == (20_000, 0, 1)
            # AES-GCM uses no sequence number, but the cipher after the next rekey may.
            assert pair.client._send_seq == pair.server._recv_seq
            assert near.chan._send_window == far.chan._recv_window

            pair.client._rekey_bytes = 20_000
            fast_path.send_data(near.chan, [memoryview(b"x")], 1)
            assert internals.rekeying(pair.client)

    asyncio.run(scenario())


def test_data_after_our_eof_is_refused():
    async def scenario():
        async with connected() as pair:
            near, _ = await pair.open_channel()
            near.chan.write_eof()
            with pytest.raises(BrokenPipeError):
                fast_path.send_data(near.chan, [memoryview(b"late")], 4)

    both_ways(scenario)


def seal(server, payload, padding=None, claimed_padding=None):
    """A packet under the server's keys, however malformed it is inside."""
    padding = 4 + -(len(payload) + 5) % 16 if padding is None else padding
    packet = bytes([padding if claimed_padding is None else claimed_padding]) + payload + bytes(padding)
    return b"".join(server._send_encryption.encrypt_packet(0, UInt32(len(packet)), packet))


def data(content, channel=0):
    return bytes([MSG_CHANNEL_DATA]) + UInt32(channel) + String(content)


def flipped(packet, at):
    damaged = bytearray(packet)
    damaged[at] ^= 1
    return bytes(damaged)


async def reception(middle, seed):
    """What the client makes of a good packet, then `middle`, then good ones."""
    async with connected() as pair:
        near, _ = await pair.open_channel(window=WINDOW)
        internals.take_over_window(near.chan)
        await asyncio.sleep(0)  # asyncssh starts to deliver in the next turn of the loop.
        closes, server, first_number = (
            count_calls(pair.client, "_force_close"),
            pair.server,
            pair.client._recv_seq,
        )
        wire = seal(server, data(b"<")) + middle(server) + seal(server, data(b">"))
        wire += seal(server, bytes([MSG_IGNORE]) + String(bytes(2000)))
        for piece in splits(wire, random.Random(seed)) if seed else [wire]:
            pair.feed(piece)
        packets, error = pair.client._recv_seq - first_number, closes[0][0] if closes else None
        return bytes(near.received), repr(error), near.at_eof, near.chan._recv_window, packets


def skip_one(server):
    seal(server, data(b"lost"))
    return b""


HARMLESS = {
    "nothing": lambda server: b"",
    "empty data": lambda server: seal(server, data(b"")),
    "ignore": lambda server: seal(server, bytes([MSG_IGNORE]) + String(b"x")),
    "unknown kind": lambda server: seal(server, bytes([192]) + data(b"x")[1:]),
    "short padding": lambda server: seal(server, data(b""), padding=2),
    "long padding": lambda server: seal(server, data(b""), padding=246),
}
FATAL = {
    "bit in the length": lambda server: flipped(seal(server, data(b"x")), 3),
    "longer length": lambda server: flipped(seal(server, data(b"x")), 2),
    "huge length": lambda server: flipped(seal(server, data(b"x")), 0),
    "bit in the first block": lambda server: flipped(seal(server, data(b"x" * 99)), 9),
    "bit in the data": lambda server: flipped(seal(server, data(b"x" * 99)), 60),
    "bit in the tag": lambda server: flipped(seal(server, data(b"x")), -1),
    "zero length": lambda server: bytes(20),
    "cut short": lambda server: seal(server, data(b"x" * 99))[:-7],
    "dropped": skip_one,
    "replayed": lambda server: seal(server, data(b"")) * 2,
    "swapped": lambda server: b"".join([seal(server, data(b"x")), seal(server, data(b"y"))][::-1]),
    "unknown channel": lambda server: seal(server, data(b"x", channel=9)),
    "past the window": lambda server: seal(server, data(bytes(WINDOW))),
    "after EOF": lambda server: seal(server, bytes([MSG_CHANNEL_EOF]) + UInt32(0)),
    "trailing bytes": lambda server: seal(server, data(b"x") + b"y"),
    "overlong string": lambda server: seal(server, struct.pack(">BII", MSG_CHANNEL_DATA, 0, 9) + b"x"),
    "no room for a channel": lambda server: seal(server, bytes([MSG_CHANNEL_DATA])),
    "no padding": lambda server: seal(server, data(b"x" * 6), padding=0),
    "padding past the packet": lambda server: seal(server, data(b"x"), claimed_padding=200),
}


@pytest.mark.parametrize("name", [*HARMLESS, *FATAL])
def test_an_odd_or_damaged_packet_is_judged_as_asyncssh_judges_it(name):
    for seed in range(3):
        received, error, *_ = both_ways(reception, (HARMLESS | FATAL)[name], seed)
        assert (received, error == "None") == ((b"<>", True) if name in HARMLESS else (b"<", False))
