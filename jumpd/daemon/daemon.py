"""The parts put together, and the daemon's life: start, reload, drain, stop."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any

from jumpd import __version__
from jumpd.access.owner_keys import OwnerKeys
from jumpd.config import load
from jumpd.config.files import stamp
from jumpd.config.schema import Config, Forward
from jumpd.control.client import CommandError
from jumpd.core.address import Address
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.daemon.instance_lock import InstanceLock
from jumpd.daemon.ports import Listener, ListenSpec, Ports
from jumpd.daemon.systemd import Systemd
from jumpd.links.pool import Pool
from jumpd.listeners.control import ControlListener, Handler
from jumpd.listeners.forward import ForwardListener
from jumpd.listeners.metrics import MetricsListener
from jumpd.listeners.ssh import SshListener
from jumpd.net.clock import Clock
from jumpd.net.sockets import Acceptor
from jumpd.report.history import History
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.resume.launcher import Launcher
from jumpd.routing.resolve import Resolver
from jumpd.ssh import keys
from jumpd.ssh.context import DialContext
from jumpd.targets.monitor import Sentries
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.services import Services

ANY_PORT = Address("127.0.0.1", 0)
MAX_FORWARDS = 256
# A private daemon that `jumpd run` has not claimed by now has lost it.
CLAIM_WITHIN = 30.0
SHUTDOWN = Failure(Cause.SHUTDOWN, f"jumpd was stopped. Start it again and retry; {STILL_RUNNING}.")


class Mode(StrEnum):
    FOREGROUND = "foreground"
    DETACHED = "detached"
    ON_DEMAND = "on-demand"
    PRIVATE = "private"


class Daemon:
    def __init__(
        self, config: Config, named_config: str | None, state: str, mode: Mode, lock: InstanceLock
    ) -> None:
        self.config, self.mode, self.lock, self.state = config, mode, lock, state
        self.named_config = named_config
        self.clock = clock = Clock()
        self.metrics = Metrics(self.snapshot)
        self.pool = Pool(clock, self.metrics, state, lambda: self.config.supervise)
        self._config_stamp = stamp(config.path)
        self.services = Services(
            self._current_config,
            clock,
            self.pool,
            Resolver(lambda: self.ssh_address),
            Launcher(clock, self.pool.around.tasks),
            Sentries(clock, self.metrics),
            lambda: {
                at.port for at, one in self.forwards(self.ports, self.added_ports) if one.allow != "all"
            },
        )
        self.tunnels = Tunnels(self.services, History(state))
        self.owner_keys = OwnerKeys(self.pool.around.keyring)
        self.ports, self.added_ports = Ports(), Ports()
        self.claimed = False
        self._ssh = SshListener(self.tunnels, self.owner_keys)
        self._metrics_listener = MetricsListener(self.metrics)
        self._systemd = Systemd()
        self._began = clock.now()
        self._stop_by: float | None = None
        self._dismissal: Failure | None = None

    # Ports.

    @property
    def ssh_address(self) -> Address | None:
        return self.ports.address_of(self._ssh)

    def _open_ports(self, config: Config) -> None:
        listen = config.listen
        wanted: dict[ListenSpec, Listener] = {}
        if self.mode is Mode.PRIVATE:
            wanted[ListenSpec(ANY_PORT, "listen.ssh")] = self._ssh
        else:
            for key, address, listener in (
                ("ssh", listen.ssh, self._ssh),
                ("metrics", listen.metrics, self._metrics_listener),
            ):
                if address and (self.mode is not Mode.ON_DEMAND or key in listen.explicit):
                    wanted[ListenSpec(address, f"listen.{key}")] = listener
        for forward in config.forwards:
            wanted[_spec(forward)] = ForwardListener(self.tunnels, forward, DialContext())
        # A tunnel on stdin needs no port, and two runs at once must not collide.
        self.ports.apply(wanted, optional=self.mode in (Mode.PRIVATE, Mode.ON_DEMAND))
        self.metrics.expect(config.bastions)
        for warning in load.warnings(config):
            log.warning("config_warning", message=warning)

    def forwards(self, *among: Ports) -> list[tuple[Address, Forward]]:
        listening = [port for ports in among for port in ports.open.values()]
        return [
            (port.address, port.listener.forward)
            for port in listening
            if isinstance(port.listener, ForwardListener)
        ]

    def add_forward(self, forward: Forward, context: DialContext) -> Address:
        """Asking again for the same thing gives the same port."""
        for address, other in self.forwards(self.added_ports, self.ports):
            same_place = forward.listen in (address, Address(address.host, 0))
            if same_place and (other.to, other.via, other.allow, other.options) == (
                forward.to,
                forward.via,
                forward.allow,
                forward.options,
            ):
                return address
            if forward.listen == address:
                raise CommandError(f"{address} already forwards to {other.to}; choose another port")
        if len(self.added_ports.open) >= MAX_FORWARDS:
            raise Failure(
                Cause.OVERLOADED, f"jumpd has {MAX_FORWARDS} added forwards. Restart it to drop them."
            )
        listener = ForwardListener(self.tunnels, forward, context)
        kept = {spec: port.listener for spec, port in self.added_ports.open.items()}
        self.added_ports.apply(kept | {_spec(forward): listener})
        return self.added_ports.open[_spec(forward)].address

    def _current_config(self) -> Config:
        """Nobody knowingly started an on-demand daemon, so nobody would think of reloading it."""
        if self.mode is Mode.ON_DEMAND and (now := stamp(self.config.path)) != self._config_stamp:
            self._config_stamp = now
            with contextlib.suppress(CommandError):  # It is logged.
                self.reload()
        return self.config

    def reload(self) -> None:
        """Open tunnels keep the settings that they began with. Raises CommandError and changes nothing."""
        if self._stop_by is not None:
            raise CommandError("the daemon is stopping")
        try:
            config = load.load(self.named_config)
            self._open_ports(config)
        except (load.ConfigError, CommandError) as error:
            self.metrics.reloads.labels("failed").inc()
            log.error("reload_failed", message=str(error))
            raise CommandError(
                f"{error} (the daemon keeps its old config)", getattr(error, "status", 2)
            ) from None
        self.config = config
        self.metrics.reloads.labels("ok").inc()
        log.info("reloaded", config=config.path)

    # Life.

    async def run(self, handlers: Mapping[str, Handler], ready: Callable[[], None]) -> None:
        await self._load_keys()
        self._open_ports(self.config)
        control = ControlListener(self.tunnels, handlers)
        self._control = Acceptor(self.lock.listen(), control.serve, control.refuse)
        self.clock.subscribe(self._systemd.tick)
        ticking = asyncio.create_task(self.clock.run())
        log.info("ready", version=__version__, pid=os.getpid(), mode=self.mode.value, socket=self.lock.path)
        self._systemd.notify("READY=1")
        ready()
        await self.clock.until(self._finished)

        self._close_doors()
        self.tunnels.refusal = SHUTDOWN
        self.tunnels.end_all(SHUTDOWN)
        await self.tunnels.tasks.wait(1.5)
        self._ssh.close()
        self.pool.close()
        self.services.resolver.ssh_config.close()
        await asyncio.sleep(0.05)  # For the goodbyes to leave.
        for tasks in (self.tunnels.tasks, self.pool.around.tasks, control.tasks):
            await tasks.close()
        ticking.cancel()
        log.info("stopped")

    async def _load_keys(self) -> None:
        """A private daemon uses the lasting host key if there is one, and leaves no key behind."""
        path = os.path.join(self.state, "host_key")
        try:
            if self.mode is Mode.PRIVATE:
                self.host_key = keys.own_key(path) if os.path.exists(path) else keys.generate()
            else:
                self.host_key = keys.own_key(path)
                self.owner_keys.generated.add(
                    keys.own_key(os.path.join(self.state, "client_key")).public_data
                )
        except OSError as error:
            raise CommandError(f"can't set up jumpd's keys: {error}") from None
        self.pool.around.own_host_key = self.host_key.public_data
        await self._ssh.prepare(self.host_key)

    def _finished(self) -> bool:
        now = self.clock.now()
        if self._dismissal:
            self.tunnels.dismiss_all(self._dismissal)
        if self._stop_by is not None:
            return now >= self._stop_by or not len(self.tunnels)
        if self.mode is Mode.PRIVATE:
            return not self.claimed and now - self._began > CLAIM_WITHIN
        needed = len(self.tunnels) or self.ports.open or self.added_ports.open or self.pool.held_open
        if self.mode is not Mode.ON_DEMAND or needed or self.pool.around.keyring.added:
            return False
        return now - self.tunnels.used_at > self.config.limits.idle_exit

    def stop(self, *, drain: bool = True, dismissal: Failure | None = None) -> None:
        """Take no new tunnels, and give the open ones a bounded time. Asking twice means now.

        With `dismissal`, they get that time only to deliver what their clients have written.
        """
        self._stop_by = self.clock.now() + (
            self.config.limits.drain if drain and not self.tunnels.refusal else 0
        )
        self._dismissal = self._dismissal or dismissal
        self.pool.around.stopping = True
        self.tunnels.refusal = Failure(Cause.SHUTDOWN, "jumpd is stopping. Try again in a moment.")
        self._systemd.notify("STOPPING=1")
        log.info("stopping", tunnels=len(self.tunnels))

    def step_down(self) -> None:
        """Make way for `jumpd serve`. Open tunnels run to their end."""
        self._close_doors()
        self._stop_by = self._stop_by or float("inf")
        log.info("stepped_down", tunnels=len(self.tunnels))

    def _close_doors(self) -> None:
        self._control.close()
        self.ports.apply({})
        self.added_ports.apply({})
        self.lock.leave()

    def snapshot(self) -> dict[str, Any]:
        """What `status` prints and the gauges are read from."""
        listeners = {"ssh": self.ssh_address, "metrics": self.ports.address_of(self._metrics_listener)}
        forwards = self.forwards(self.ports, self.added_ports)
        return {
            "version": 1,
            "daemon": {
                "version": __version__,
                "pid": os.getpid(),
                "mode": self.mode.value,
                "config": self.config.path if self.config.exists else None,
                "socket": self.lock.path,
                "uptime_seconds": round(self.clock.now() - self._began, 3),
                **{name: address and str(address) for name, address in listeners.items()},
            },
            "links": self.pool.describe(),
            **self.tunnels.describe(),
            "forwards": [{"listen": str(at), "to": str(one.to), "via": one.via} for at, one in forwards],
            "tasks": len(asyncio.all_tasks()),
        }


def _spec(forward: Forward) -> ListenSpec:
    return ListenSpec(forward.listen, f"the forward to {forward.to}", forward)
