"""The parts put together, and the daemon's life: start, reload, drain, stop."""

import asyncio
import contextlib
import math
import os
import random
from collections.abc import Awaitable, Callable, Mapping
from enum import StrEnum
from typing import Any

from jumpd import __version__
from jumpd.access.owner_keys import OwnerKeys
from jumpd.config import load
from jumpd.config.files import stamp
from jumpd.config.schema import Config
from jumpd.control.client import CommandError
from jumpd.core.address import Address
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.daemon.forwards import Forwards, spec_of
from jumpd.daemon.instance_lock import InstanceLock
from jumpd.daemon.ports import Listener, ListenSpec, Ports
from jumpd.daemon.systemd import Systemd
from jumpd.listeners.control import ControlListener, Handler
from jumpd.listeners.forward import ForwardListener
from jumpd.listeners.metrics import MetricsListener
from jumpd.listeners.proxy.listener import ProxyListener
from jumpd.listeners.ssh import SshListener
from jumpd.net import owners
from jumpd.net.clock import Clock
from jumpd.net.network import SystemNetwork
from jumpd.net.route_monitor import RouteMonitor
from jumpd.net.sockets import Acceptor
from jumpd.net.tasks import Tasks
from jumpd.report.history_writer import HistoryWriter
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.routing.resolve import Resolver
from jumpd.ssh import keys
from jumpd.ssh.client import SshClient
from jumpd.ssh.keyring import Keyring
from jumpd.tunnel.adopt import Adopter
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.wiring import wire

ANY_PORT = Address("127.0.0.1", 0)
IDLE_CHECK = 60.0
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
        self._config_stamp = stamp(config.path)
        self.clock, rng = Clock(), random.Random()
        self.metrics, self.history = Metrics(self.snapshot), HistoryWriter(state)
        self.keyring, self.tasks, self._network = Keyring(self.clock.real), Tasks(), SystemNetwork()
        self.resolver = Resolver(self._current_config, lambda: self.ssh_address, one_run=mode is Mode.PRIVATE)
        ssh = SshClient(self.keyring, state, self.tasks, self._listener_key)
        self.opener, self.pool, self.launcher = wire(
            self._current_config,
            self.resolver,
            self._network,
            ssh,
            self._serves_only_owner,
            self.metrics,
            self.clock,
            self.tasks,
            rng,
        )
        self.tunnels = Tunnels(
            self._current_config, self.opener, self.history.add, self.metrics, self.clock, rng
        )
        self.owner_keys = OwnerKeys(self.keyring, self._bastion_key_files)
        self.ports = Ports()
        self.forwards = Forwards(self.tunnels, self.resolver, self.ports)
        self.claimed = False
        self._ssh = SshListener(self.tunnels, self.owner_keys)
        self._metrics_listener = MetricsListener(self.metrics)
        # A private daemon has one only if its run asks.
        self.proxy = None if mode is Mode.PRIVATE else ProxyListener(self.tunnels)
        self._systemd = Systemd()
        self._began = self.clock.real()
        self._stop_by: float | None = None
        # Fires when the daemon may have become free to exit.
        self._changed = self.tunnels.emptied

    # Ports.

    @property
    def ssh_address(self) -> Address | None:
        return self.ports.address_of(self._ssh)

    def open_run_proxy(self, listener: ProxyListener) -> Address | None:
        self.proxy = listener
        self.ports.apply(self._wanted_ports(self.config), optional=True)
        return self.ports.address_of(listener)

    def _wanted_ports(self, config: Config) -> dict[ListenSpec, Listener]:
        listen = config.listen
        wanted: dict[ListenSpec, Listener] = {}
        if self.mode is Mode.PRIVATE:
            wanted[ListenSpec(ANY_PORT, "listen.ssh")] = self._ssh
            if self.proxy:
                wanted[ListenSpec(ANY_PORT, "--proxy")] = self.proxy
        else:
            addresses = {"ssh": listen.ssh, "metrics": listen.metrics, "proxy": listen.proxy}
            for key, listener in self._listeners().items():
                if (
                    listener
                    and (address := addresses[key])
                    and (self.mode is not Mode.ON_DEMAND or key in listen.explicit)
                ):
                    wanted[ListenSpec(address, f"listen.{key}")] = listener
        for forward in config.forwards:
            wanted[spec_of(forward)] = ForwardListener(self.tunnels, forward, None)
        return wanted

    def _listeners(self) -> dict[str, Listener | None]:
        return {"ssh": self._ssh, "metrics": self._metrics_listener, "proxy": self.proxy}

    def _open_ports(self, config: Config) -> None:
        # A tunnel on stdin needs no port, and two runs at once must not collide.
        self.ports.apply(self._wanted_ports(config), optional=self.mode in (Mode.PRIVATE, Mode.ON_DEMAND))
        self.metrics.expect(config.bastion_labels)
        for warning in load.warnings(config):
            log.warning("config_warning", message=warning)

    def _serves_only_owner(self, port: int) -> bool:
        """Any port of a jumpd's, unless it is a forward of ours that is open to all."""
        shared = [at.host for at, one in self.forwards.all if at.port == port and one.forward.allow == "all"]
        return owners.jumpd_listens_on(port, other_than=shared)

    async def _bastion_key_files(self) -> set[str]:
        chains = await self.resolver.configured(self.tunnels.context)
        return {path for chain in chains for hop in chain for path in hop.login.identity_files}

    def _listener_key(self) -> bytes | None:
        """A hop with this key is this very daemon. Other daemons share the key, and may well be hops."""
        return self.host_key.public_data if self.ssh_address and self.mode is not Mode.PRIVATE else None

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
            self._load_client_key()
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

    async def run(self, handlers: Mapping[str, Handler], ready: Callable[[], Awaitable[None]]) -> None:
        await self._load_keys()
        self._open_ports(self.config)
        adopter = Adopter(self.tunnels, self.resolver, self.pool)
        control = ControlListener(self.tunnels, self.keyring, adopter, handlers)
        self._control = Acceptor(self.lock.listen(), control.serve, control.refuse)
        self.route_monitor = RouteMonitor(self._network.changed)
        self.tasks.spawn(self._systemd.feed_watchdog())
        log.info("ready", version=__version__, pid=os.getpid(), mode=self.mode.value, socket=self.lock.path)
        self._systemd.notify("READY=1")
        await ready()
        while (left := self._time_left()) > 0:
            await self._rest(left)

        self._close_doors()
        self.route_monitor.close()
        self.tunnels.refusal = SHUTDOWN
        self.tunnels.end_all(SHUTDOWN.outcome)
        await self.tunnels.tasks.wait(1.5)
        self._ssh.close()
        self.pool.retire(Failure(Cause.SHUTDOWN, "jumpd is stopping."))
        self.resolver.ssh_config.close()
        await self.history.flush(1.0)
        await asyncio.sleep(0.05)  # For the goodbyes to leave.
        for tasks in (self.tunnels.tasks, self.tasks, control.tasks):
            await tasks.close()
        if self.proxy:
            await self.proxy.close()
        log.info("stopped")

    async def _load_keys(self) -> None:
        """A private daemon uses the lasting host key if there is one, and leaves no key behind."""
        path = os.path.join(self.state, "host_key")
        try:
            fresh = self.mode is Mode.PRIVATE and not os.path.exists(path)
            self.host_key = keys.generate() if fresh else keys.own_key(path)
        except OSError as error:
            raise CommandError(f"can't set up jumpd's keys: {error}") from None
        self._load_client_key()
        await self._ssh.prepare(self.host_key)

    def _load_client_key(self) -> None:
        try:
            if self.mode is not Mode.PRIVATE:
                self.owner_keys.use_client_key(os.path.join(self.state, "client_key"))
        except OSError as error:
            raise CommandError(f"can't set up jumpd's keys: {error}") from None

    async def _rest(self, seconds: float) -> None:
        """This uses the loop's timer and not the clock's, which would wake an idle daemon twice a second."""
        woken = asyncio.Event()
        self._changed.subscribe(woken.set)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await woken.wait()
        self._changed.unsubscribe(woken.set)

    def _time_left(self) -> float:
        """How long the daemon goes on, at least. It is looked at again then."""
        if self._stop_by is not None:
            return self._stop_by - self.clock.now() if len(self.tunnels) else 0.0
        real, idle_exit = self.clock.real(), self.config.limits.idle_exit
        if self.mode is Mode.PRIVATE:
            return math.inf if self.claimed else self._began + CLAIM_WITHIN - real
        if self.mode is not Mode.ON_DEMAND:
            return math.inf
        has_ports = self.ports.open or self.forwards.ports.open
        if len(self.tunnels) or has_ports or self.pool.held_open or self.keyring.added:
            return min(idle_exit, IDLE_CHECK)
        return min(self.tunnels.used_at + idle_exit - real, IDLE_CHECK)

    def stop(self, *, drain: bool = True) -> None:
        """Take no new tunnels, and give the open ones a bounded time. Asking twice means now."""
        self._stop_by = self.clock.now() + (
            self.config.limits.drain if drain and not self.tunnels.refusal else 0
        )
        self.pool.retire()
        self.tunnels.refusal = Failure(Cause.SHUTDOWN, "jumpd is stopping. Try again in a moment.")
        self._systemd.notify("STOPPING=1")
        log.info("stopping", tunnels=len(self.tunnels))
        self._changed.fire()

    def step_down(self) -> None:
        """Make way for `jumpd serve`. Open tunnels run to their end."""
        self._close_doors()
        self._stop_by = self._stop_by or float("inf")
        log.info("stepped_down", tunnels=len(self.tunnels))
        self._changed.fire()

    def _close_doors(self) -> None:
        self._control.close()
        self.ports.apply({})
        self.forwards.ports.apply({})
        self.lock.leave()

    def snapshot(self) -> dict[str, Any]:
        """What `status` prints and the gauges are read from."""
        listeners = {name: self.ports.address_of(listener) for name, listener in self._listeners().items()}
        return {
            "version": 1,
            "daemon": {
                "version": __version__,
                "pid": os.getpid(),
                "mode": self.mode.value,
                "config": self.config.path if self.config.exists else None,
                "socket": self.lock.path,
                "uptime_seconds": round(self.clock.real() - self._began, 3),
                **{name: address and str(address) for name, address in listeners.items()},
            },
            "links": self.pool.describe(),
            **self.tunnels.describe(),
            "forwards": self.forwards.describe(),
            "tasks": len(asyncio.all_tasks()),
        }
