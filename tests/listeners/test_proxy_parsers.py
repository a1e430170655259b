"""The proxy's parsers, fuzzed: any bytes in any pieces give a sound target, a refusal, or a wait for more."""

import ipaddress

import h11
from hypothesis import given, settings
from hypothesis import strategies as st

from jumpd.core.address import parse_target
from jumpd.listeners.proxy.handshake import ProxyLogin
from jumpd.listeners.proxy.http import Http
from jumpd.listeners.proxy.socks import Socks

LOGIN = ProxyLogin("jumpd", "right")
LONGEST_HANDSHAKE = 1032
FUZZ = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def counted(data):
    return bytes([len(data)]) + data


def feed(parser, data, size):
    """Returns the replies, and the bytes that are for the target."""
    replies, at = b"", 0
    while at < len(data) and not (parser.target or parser.refusal):
        replies += parser.feed(data[at : at + size])
        at += size
    return replies, parser.early + data[at:] if parser.target else b""


@st.composite
def socks_handshakes(draw):
    host = draw(st.ip_addresses() | st.from_regex(r"[a-z][a-z0-9-]{0,40}\.internal", fullmatch=True))
    port = draw(st.integers(1, 65535))
    if isinstance(host, str):
        address = b"\3" + counted(host.encode())
    else:
        address = (b"\1" if isinstance(host, ipaddress.IPv4Address) else b"\4") + host.packed
    greeting = b"\5" + counted(draw(st.binary(max_size=5)) + b"\2")
    login = b"\1" + counted(b"jumpd") + counted(b"right")
    return greeting + login + b"\5\1\0" + address + port.to_bytes(2), parse_target(str(host), port)


@st.composite
def damaged(draw, whole):
    data = bytearray(draw(whole))
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(data)


@FUZZ
@given(socks_handshakes(), st.binary(max_size=20), st.integers(1, 80))
def test_a_socks_handshake_in_any_pieces_gives_its_target_and_keeps_what_follows(handshake, early, size):
    (data, target), parser = handshake, Socks(LOGIN)
    assert feed(parser, data + early, size) == (b"\5\2\1\0", early)
    assert (parser.target, parser.refusal) == (target, None)


@FUZZ
@given(
    damaged(socks_handshakes().map(lambda one: one[0]))
    | st.binary().map(b"\5\1\0\5\1\0".__add__)
    | st.binary(),
    st.integers(1, 80),
    st.sampled_from([None, LOGIN]),
)
def test_any_bytes_end_a_socks_handshake_within_its_bound_however_they_are_split(data, size, login):
    data = data.ljust(LONGEST_HANDSHAKE, b"\xff")
    whole, split = Socks(login), Socks(login)
    assert feed(whole, data, len(data)) == feed(split, data, size)
    assert (whole.target, whole.refusal) == (split.target, split.refusal)
    assert (whole.target is None) != (whole.refusal is None)
    if whole.target:
        assert parse_target(*whole.target) == whole.target
        assert login is None or b"\5jumpd\5right" in data


REQUESTS = [
    b"CONNECT [fd00::1]:22 HTTP/1.1\r\nHost: x\r\n\r\n",
    b"GET http://u:p@a.internal:81/p?q#f HTTP/1.0\r\nConnection: a, b\r\n\r\n",
    b"POST http://a/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nT: 1\r\n\r\n",
]
RESPONSES = [
    b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nT: 1\r\n\r\n",
]


@FUZZ
@given(damaged(st.sampled_from(REQUESTS)), damaged(st.sampled_from(RESPONSES)), st.integers(1, 200))
def test_damaged_http_is_refused_or_carried_and_raises_nothing_else(request, response, size):
    parser = Http(None)
    replies, _ = feed(parser, request, size)
    assert replies.startswith(b"HTTP/1.1 4") == bool(parser.refusal)
    if parser.target:
        assert parse_target(*parser.target) == parser.target
    if parser.target and parser.exchange:
        try:
            said = (response and parser.exchange.from_target(response)) + parser.exchange.from_target(b"")
        except h11.ProtocolError:
            assert not parser.exchange.finished
        else:
            # A response with bytes past its end has been passed on before those show.
            assert parser.exchange.finished and (b"Connection: close\r\n" in said or parser.exchange._spoilt)
