"""Puts the parts under a tunnel together, each with just what it uses."""

from collections.abc import Callable
from random import Random

from jumpd.config.schema import Config
from jumpd.links.dialer import Dialer
from jumpd.links.pool import Pool
from jumpd.net.clock import Clock
from jumpd.net.network import Network
from jumpd.net.tasks import Tasks
from jumpd.report.metrics import Metrics
from jumpd.resume.launcher import Launcher
from jumpd.routing.resolve import Resolver
from jumpd.ssh.client import Authenticator
from jumpd.targets.gate import Gates
from jumpd.tunnel.connect import Opener
from jumpd.tunnel.connectors import DirectConnector, HelperConnector
from jumpd.tunnel.redial import Holder


def wire(
    config: Callable[[], Config],
    resolver: Resolver,
    network: Network,
    ssh: Authenticator,
    serves_only_owner: Callable[[int], bool],
    metrics: Metrics,
    clock: Clock,
    tasks: Tasks,
    rng: Random,
) -> tuple[Opener, Holder]:
    gates = Gates(clock, tasks)
    dialer = Dialer(network, ssh, gates.open_forward, config, clock, tasks, metrics)
    pool = Pool(dialer, network.changed, clock, tasks, rng)
    resolver.spares_a_prompt = pool.spares_a_prompt
    launcher = Launcher(pool, clock, tasks, rng)
    direct = DirectConnector(network, clock, serves_only_owner)
    helper = HelperConnector(resolver, pool, launcher, direct, clock)
    opener = Opener(resolver, pool, gates, direct, helper, clock, rng)
    return opener, Holder(resolver, pool, launcher, clock, tasks, rng, {})
