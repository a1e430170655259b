"""What SOCKS5 and HTTP have in common: a client names a target, and is told how the open went."""

import secrets
from abc import ABC, abstractmethod
from typing import NamedTuple

from jumpd.core.address import Address
from jumpd.core.causes import Cause


class ProxyLogin(NamedTuple):
    user: str
    password: str

    def admit(self, user: bytes, password: bytes) -> bool:
        return secrets.compare_digest(password, self.password.encode()) and user == self.user.encode()


class ProxyHandshake(ABC):
    """Feed it until it has a `target` or a `refusal`."""

    def __init__(self, credentials: ProxyLogin | None) -> None:
        self._credentials = credentials
        self.target: Address | None = None
        # The first bytes for the target, from a client that did not wait for our reply.
        self.early = b""
        # Why the client was turned away. The reply that tells it so has been returned already.
        self.refusal: Cause | None = None

    @abstractmethod
    def feed(self, data: bytes) -> bytes:
        """Take some of the client's bytes, and return what to send it."""

    @abstractmethod
    def success(self) -> bytes: ...

    @abstractmethod
    def failure(self, cause: str, sentence: str) -> bytes: ...
