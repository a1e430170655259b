"""The ways in to one scope: the daemon's own, or those of one run."""

from jumpd.access.owner_keys import OwnerKeys
from jumpd.config.schema import Config
from jumpd.daemon.forwards import Forwards, spec_of
from jumpd.daemon.ports import Listener, ListenSpec, Ports
from jumpd.listeners.forward import ForwardListener
from jumpd.listeners.proxy.listener import ProxyListener
from jumpd.listeners.ssh import SshListener
from jumpd.ssh.keyring import Keyring
from jumpd.tunnel.far_names import FarNames
from jumpd.tunnel.scope import Scope


class Doors:
    def __init__(self, scope: Scope, keyring: Keyring, proxy: ProxyListener | None) -> None:
        self.scope, self.keyring, self.proxy = scope, keyring, proxy
        self.owner_keys = OwnerKeys(keyring, self._bastion_key_files)
        self.ssh = SshListener(scope, self.owner_keys)
        self.ports = Ports()
        # Only a run has this.
        self.far_names: FarNames | None = None
        self.forwards = Forwards(scope, scope.resolver, self.ports)

    async def _bastion_key_files(self) -> set[str]:
        chains = await self.scope.resolver.configured(self.scope.context)
        return {path for chain in chains for hop in chain for path in hop.login.identity_files}

    def configured_forwards(self, config: Config) -> dict[ListenSpec, Listener]:
        return {spec_of(forward): ForwardListener(self.scope, forward, None) for forward in config.forwards}

    @property
    def has_ports(self) -> bool:
        return bool(self.ports.open or self.forwards.ports.open)

    @property
    def has_clients(self) -> bool:
        """Some have yet to ask for a tunnel, and a client of the listener may ask for another at any time."""
        return bool(self.ssh.connections or (self.proxy and self.proxy.busy))

    def close_ports(self) -> None:
        self.ports.apply({})
        self.forwards.ports.apply({})

    async def close(self) -> None:
        self.close_ports()
        self.ssh.close()
        if self.proxy:
            await self.proxy.close()

    def addresses(self) -> dict[str, str | None]:
        found = {"ssh": self.ports.address_of(self.ssh), "proxy": self.ports.address_of(self.proxy)}
        return {name: address and str(address) for name, address in found.items()}
