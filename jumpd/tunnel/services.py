"""What all tunnels share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jumpd.config.schema import Config
from jumpd.helper.launcher import Launcher
from jumpd.net.clock import Clock
from jumpd.tunnel.request import Choices
from jumpd.tunnel.sentry import Sentries
from jumpd.upstream.pool import Pool
from jumpd.upstream.resolve import Resolver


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
    defaults: Choices = field(default_factory=Choices)
