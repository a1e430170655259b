"""The daemon's TCP ports. A change of config opens all that it asks for, or changes nothing."""

import errno
import socket
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from jumpd.control.client import CommandError
from jumpd.core.address import Address
from jumpd.core.causes import Failure
from jumpd.net import owners, sockets
from jumpd.report.log import log


class Listener(Protocol):
    def serve(self, sock: socket.socket) -> None: ...
    def refuse(self, sock: socket.socket, failure: Failure) -> None: ...


@dataclass(frozen=True)
class ListenSpec:
    """A port that is asked for. `detail` tells apart several that ask for any free port."""

    address: Address
    what: str
    detail: Hashable = None


class Port:
    def __init__(self, spec: ListenSpec, listener: Listener, inherited: socket.socket | None) -> None:
        self.listener, self.what, self.address = listener, spec.what, spec.address
        self.listen(inherited)

    def listen(self, inherited: socket.socket | None = None) -> None:
        try:
            self.sock = inherited or sockets.bind(self.address)
            self._acceptor = sockets.Acceptor(
                self.sock,
                lambda client: self.listener.serve(client),
                lambda *refusal: self.listener.refuse(*refusal),
            )
        except OSError as error:
            why = sockets.reason(error)
            if error.errno == errno.EADDRINUSE:
                why = f"the port is taken by {owners.listener_on(self.address.port) or 'another program'}"
            raise CommandError(
                f"can't listen on {self.address} for {self.what}: {why}; choose another address"
            ) from None
        self.address = self._acceptor.address
        log.info("listening", address=str(self.address), what=self.what)

    def close(self) -> None:
        self._acceptor.close()


class Ports:
    def __init__(self) -> None:
        self.open: dict[ListenSpec, Port] = {}
        # The sockets of the daemon before this one, by their purpose and the address that it had asked for.
        self.inherited: list[tuple[str, str, socket.socket]] = []

    def _inherit(self, spec: ListenSpec) -> socket.socket | None:
        for one in self.inherited:
            what, asked, sock = one
            if Address(*sock.getsockname()[:2]) == spec.address or (what, asked) == (
                spec.what,
                str(spec.address),
            ):
                self.inherited.remove(one)
                return sock
        return None

    def apply(
        self, wanted: Mapping[ListenSpec, Listener], *, optional: bool = False
    ) -> dict[ListenSpec, str]:
        """With `optional`, a port that can't be had is passed over. Returns those, each with the reason."""
        # A fixed address that changes its purpose keeps its socket, so that it is never closed.
        fixed = {spec.address: port for spec, port in self.open.items() if spec.address.port}
        # A port that moves to another address, as from 127.0.0.1 to 0.0.0.0, must close before it can be
        # bound.
        addresses = {spec.address for spec in wanted}
        numbers = {address.port for address in addresses}
        moving = [port for at, port in fixed.items() if at not in addresses and at.port in numbers]
        for port in moving:
            port.close()
        result: dict[ListenSpec, Port] = {}
        missed: dict[ListenSpec, str] = {}
        for spec, listener in wanted.items():
            try:
                kept = fixed.pop(spec.address, None) if spec.address.port else self.open.get(spec)
                result[spec] = kept or Port(spec, listener, self._inherit(spec))
            except CommandError as error:
                if optional:
                    log.warning("port_unavailable", message=str(error))
                    missed[spec] = str(error)
                    continue
                for port in set(result.values()) - set(self.open.values()):
                    port.close()
                for port in moving:
                    self._put_back(port)
                raise
        for port in set(self.open.values()) - set(result.values()):
            port.close()
        for spec, port in result.items():
            port.listener, port.what = wanted[spec], spec.what
        self.open = result
        return missed

    def _put_back(self, port: Port) -> None:
        try:
            port.listen()
        except CommandError as error:
            log.error("port_unavailable", message=str(error))
            self.open = {spec: other for spec, other in self.open.items() if other is not port}

    def address_of(self, listener: object) -> Address | None:
        return next((port.address for port in self.open.values() if port.listener is listener), None)
