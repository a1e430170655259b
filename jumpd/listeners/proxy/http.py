"""An HTTP proxy's side of CONNECT and of plain requests (RFC 9110, sections 7.6 and 9.3.6)."""

import base64
import contextlib
import re

import h11

from jumpd.core.address import Address, parse_address, parse_target, split_port
from jumpd.core.causes import Cause
from jumpd.listeners.proxy.handshake import ProxyHandshake, ProxyLogin

MAX_HEAD = 64 * 1024
_ABSOLUTE = re.compile(r"(?i)http://(?:[^/?#@]*@)?([^/?#@]+)([^#]*)(?:#.*)?")
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_FRAMING = {b"content-length", b"transfer-encoding"}
_STATUS: dict[str, int] = {
    Cause.BAD_REQUEST: 400,
    Cause.NO_ROUTE: 403,
    Cause.DENIED: 403,
    Cause.FORWARD_PROHIBITED: 403,
    Cause.OVERLOADED: 503,
    Cause.SHUTDOWN: 503,
}

Headers = list[tuple[bytes, bytes]]


def error_response(status: int, sentence: str, *headers: tuple[str, str]) -> bytes:
    """The sentence is the reason phrase too, since of a failed CONNECT most clients show only that."""
    body = sentence.encode("ascii", "backslashreplace") + b"\n"
    fields = [("Content-Type", "text/plain"), ("Content-Length", str(len(body))), *headers]
    head = h11.Response(status_code=status, reason=body[:-1], headers=[*fields, ("Connection", "close")])
    return h11.Connection(h11.SERVER).send(head) + body


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse, *also: bytes) -> Headers:
    fields = dict(message.headers)
    listed = b",".join(value for name, value in message.headers if name == b"connection")
    dropped = _HOP_BY_HOP | {*also} | ({word.strip().lower() for word in listed.split(b",")} - _FRAMING)
    if b"transfer-encoding" in fields:  # RFC 9112, section 6.3: the two must not be forwarded together.
        dropped.add(b"content-length")
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def _destination(request: h11.Request) -> tuple[Address, h11.Request]:
    """Where a plain request leads, and the request as it is sent there. Raises ValueError."""
    url = _ABSOLUTE.fullmatch(request.target.decode())
    if url is None:
        raise ValueError("this is a proxy; send CONNECT HOST:PORT, or a request for a whole http:// URL")
    authority, path = url.groups()
    host, port = split_port(authority)
    # The client's own Host stands, as it would with no proxy.
    named = dict(request.headers).get(b"host", authority.encode())
    headers = [(b"Host", named), *_end_to_end(request, b"host")]
    onward = h11.Request(
        method=request.method, target=path if path.startswith("/") else f"/{path}", headers=headers
    )
    return parse_target(host, port or 80), onward


class Exchange:
    """A client's plain requests to one target, and their responses.

    They share one connection, since NTLM logs the connection in. Each method raises h11.ProtocolError at
    bytes that are not HTTP.
    """

    def __init__(self, client: h11.Connection, request: h11.Request) -> None:
        self._client, self._target = client, h11.Connection(h11.CLIENT, MAX_HEAD)
        self.target, onward = _destination(request)
        self._unsent = self._target.send(onward)
        # What the client has sent after its last request that we took.
        self._next = b""
        self.reused = self._spoilt = False
        # The client's next request is not for this target. These are its bytes so far.
        self.elsewhere: bytes | None = None

    @property
    def owes_response(self) -> bool:
        return self._client.our_state is h11.SEND_RESPONSE

    @property
    def mid_response(self) -> bool:
        return self._client.our_state is h11.SEND_BODY

    @property
    def finished(self) -> bool:
        """No request can follow."""
        return self._spoilt or self._client.our_state in (h11.MUST_CLOSE, h11.CLOSED)

    @property
    def waiting(self) -> int:
        """The bytes of requests that the client has sent ahead of their turn."""
        ahead = self._client.their_state not in (h11.IDLE, h11.SEND_BODY)
        return len(self._client.trailing_data[0]) if ahead else 0

    def from_client(self, data: bytes) -> bytes:
        """What to send the target. Call it with nothing after a response, for any request that waited."""
        client, pieces, self._unsent = self._client, [self._unsent], b""
        if data and client.their_state is not h11.MUST_CLOSE:
            client.receive_data(data)
            self._next += data if client.their_state is h11.IDLE else b""
        while True:
            if client.our_state is client.their_state is h11.DONE and not self._spoilt:
                client.start_next_cycle()
                self._target.start_next_cycle()
                self._next, self.reused = client.trailing_data[0], True
            if client.their_state is h11.IDLE:
                event: object = self._next_request()
            else:
                event = client.next_event() if client.their_state is h11.SEND_BODY else None
            if not isinstance(event, h11.Request | h11.Data | h11.EndOfMessage):
                return b"".join(pieces)
            pieces.append(self._target.send(event))

    def _next_request(self) -> h11.Request | None:
        # A bad request is left to a new handshake, which reports it.
        with contextlib.suppress(h11.ProtocolError, ValueError):
            if not isinstance(request := self._client.next_event(), h11.Request):
                return None
            target, onward = _destination(request)
            if target == self.target:
                return onward
        self.elsewhere = self._next
        return None

    def from_target(self, data: bytes) -> bytes:
        """What to send the client. No data means that the target has closed."""
        pieces, client = [], self._client
        modern = client.their_http_version != b"1.0"
        if self.finished:
            return b""
        if not (self.owes_response or self.mid_response):
            raise h11.RemoteProtocolError("it has closed, or spoken out of turn")
        self._target.receive_data(data)
        while (self.owes_response or self.mid_response) and isinstance(
            event := self._target.next_event(), h11.Event
        ):
            if isinstance(event, h11.Response):
                headers = _end_to_end(event) + [(b"Connection", b"close")] * _is_last(event)
                event = h11.Response(status_code=event.status_code, reason=event.reason, headers=headers)
            elif isinstance(event, h11.InformationalResponse):
                if not modern:
                    continue
                event = h11.InformationalResponse(
                    status_code=event.status_code, reason=event.reason, headers=_end_to_end(event)
                )
            elif isinstance(event, h11.EndOfMessage) and not modern:
                event = h11.EndOfMessage()
            pieces.append(client.send(event) or b"")
        # Bytes past a response's end must not pass for the next response.
        self._spoilt |= client.our_state is h11.DONE and bool(self._target.trailing_data[0])
        return b"".join(pieces)


def _is_last(response: h11.Response) -> bool:
    """Will the target close after this response?"""
    fields = dict(response.headers)
    options = b",".join(value for name, value in response.headers if name == b"connection").lower()
    is_framed = bool(_FRAMING & fields.keys()) or response.status_code in (204, 304)
    return b"close" in options or response.http_version < b"1.1" or not is_framed


class Http(ProxyHandshake):
    def __init__(self, credentials: ProxyLogin | None) -> None:
        super().__init__(credentials)
        self._client = h11.Connection(h11.SERVER, MAX_HEAD)
        # Set for a plain request.
        self.exchange: Exchange | None = None

    def feed(self, data: bytes) -> bytes:
        self._client.receive_data(data)
        try:
            request = self._client.next_event()
            if not isinstance(request, h11.Request):
                return b""
            if not self._admits(request):
                self.refusal = Cause.DENIED
                sentence = "jumpd: this proxy needs the password that `jumpd run --proxy` exported"
                return error_response(407, sentence, ("Proxy-Authenticate", 'Basic realm="jumpd"'))
            self.target = self._accept(request)
        except h11.ProtocolError as error:
            # h11's own message quotes the line, which may hold a password.
            self.refusal = Cause.BAD_REQUEST
            if error.error_status_hint == 431:
                return error_response(431, f"jumpd: the request's head is over {MAX_HEAD // 1024} KiB")
            return error_response(400, "jumpd: that is not HTTP/1 or SOCKS5; the proxy's URL starts http://")
        except ValueError as error:
            self.refusal = Cause.BAD_REQUEST
            return error_response(400, f"jumpd: {error}")
        return b""

    def _admits(self, request: h11.Request) -> bool:
        if self._credentials is None:
            return True
        scheme, _, token = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")
        try:
            user, _, password = base64.b64decode(token).partition(b":")
        except ValueError:
            return False
        return scheme.lower() == b"basic" and self._credentials.admit(user, password)

    def _accept(self, request: h11.Request) -> Address:
        if request.method == b"CONNECT":
            self.early = self._client.trailing_data[0]
            return parse_address(request.target.decode())
        self.exchange = Exchange(self._client, request)
        self.early = self.exchange.from_client(b"")
        return self.exchange.target

    def success(self) -> bytes:
        return b"" if self.exchange else b"HTTP/1.1 200 Connection established\r\n\r\n"

    def failure(self, cause: str, sentence: str) -> bytes:
        return error_response(_STATUS.get(cause, 502), sentence)
