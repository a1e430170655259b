"""An HTTP proxy's side of CONNECT and of plain requests (RFC 9110, sections 7.6 and 9.3.6)."""

import base64
import re

import h11

from jumpd.core.address import Address, parse_address, parse_target, split_port
from jumpd.core.causes import Cause
from jumpd.listeners.proxy.handshake import Credentials, Handshake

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


class Exchange:
    """One plain request and its response.

    Both sides are told to close after it. A client's next request may be for another host, and must
    not go down this tunnel. Each method raises h11.ProtocolError at bytes that are not HTTP.
    """

    def __init__(self, client: h11.Connection, request: h11.Request, authority: bytes, path: bytes) -> None:
        self._client = client
        self._target = h11.Connection(h11.CLIENT, MAX_HEAD)
        headers = [(b"Host", authority), *_end_to_end(request, b"host"), (b"Connection", b"close")]
        self._unsent = self._target.send(h11.Request(method=request.method, target=path, headers=headers))

    @property
    def answered(self) -> bool:
        """The response's head has gone to the client."""
        return self._client.our_state is not h11.SEND_RESPONSE

    @property
    def finished(self) -> bool:
        return self._client.our_state in (h11.DONE, h11.MUST_CLOSE, h11.CLOSED)

    def from_client(self, data: bytes) -> bytes:
        """What to send the target."""
        pieces, self._unsent = [self._unsent], b""
        if data and self._client.their_state is h11.SEND_BODY:
            self._client.receive_data(data)
        while self._client.their_state is h11.SEND_BODY:
            event = self._client.next_event()
            if not isinstance(event, h11.Data | h11.EndOfMessage):
                break
            pieces.append(self._target.send(event))
        return b"".join(pieces)

    def from_target(self, data: bytes) -> bytes:
        """What to send the client. No data means that the target has closed."""
        pieces = []
        modern = self._client.their_http_version != b"1.0"
        if not self.finished:
            self._target.receive_data(data)
        while not self.finished and isinstance(event := self._target.next_event(), h11.Event):
            if isinstance(event, h11.Response):
                headers = [*_end_to_end(event), (b"Connection", b"close")]
                event = h11.Response(status_code=event.status_code, reason=event.reason, headers=headers)
            elif isinstance(event, h11.InformationalResponse):
                if not modern:
                    continue
                event = h11.InformationalResponse(
                    status_code=event.status_code, reason=event.reason, headers=_end_to_end(event)
                )
            elif isinstance(event, h11.EndOfMessage) and not modern:
                event = h11.EndOfMessage()
            pieces.append(self._client.send(event) or b"")
        return b"".join(pieces)


class Http(Handshake):
    def __init__(self, credentials: Credentials | None) -> None:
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
        url = _ABSOLUTE.fullmatch(request.target.decode())
        if url is None:
            raise ValueError("this is a proxy; send CONNECT HOST:PORT, or a request for a whole http:// URL")
        authority, path = url.groups()
        host, port = split_port(authority)
        target = parse_target(host, port or 80)
        path = path if path.startswith("/") else f"/{path}"
        self.exchange = Exchange(self._client, request, authority.encode(), path.encode())
        self.early = self.exchange.from_client(b"")
        return target

    def success(self) -> bytes:
        return b"" if self.exchange else b"HTTP/1.1 200 Connection established\r\n\r\n"

    def failure(self, cause: str, sentence: str) -> bytes:
        return error_response(_STATUS.get(cause, 502), sentence)
