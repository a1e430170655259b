"""What all tunnels share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jumpd.config.schema import Config
from jumpd.links.pool import Pool
from jumpd.net.clock import Clock
from jumpd.resume.launcher import Launcher
from jumpd.routing.resolve import Resolver
from jumpd.targets.monitor import Sentries
from jumpd.tunnel.request import TunnelOptions


@dataclass
class Services:
    config: Callable[[], Config]
    clock: Clock
    pool: Pool
    resolver: Resolver
    launcher: Launcher
    sentries: Sentries
    # The ports of the forwards that serve only the owner.
    private_ports: Callable[[], set[int]]
    # The OPTIONS of `jumpd run`.
    defaults: TunnelOptions = field(default_factory=TunnelOptions)
