"""What a listener hands over, and the plan that the config makes of it."""

import asyncio
from dataclasses import dataclass, field, replace

from jumpd.config.schema import Bastion, Config, Overrides, Route, Supervise
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.routes import DIRECT, Hops, parse_hops
from jumpd.net.stream import Stream
from jumpd.ssh.context import DialContext

# What had arrived before a cut gets this long to reach the client.
LAST_BYTES = 0.5


class Client:
    """The near side of a tunnel. Each listener says how its clients are told things."""

    # The client can't show a message of ours, other than inside an SSH stream that has not begun.
    stderr_hidden = True

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def opened(self) -> None:
        """The target has accepted."""

    def notice(self, text: str, *, progress: bool = False) -> None:
        """News for the person. Progress is only worth showing on a terminal."""

    async def conclude(self, record: Record) -> None:
        """The tunnel is over. Close the stream, in a way that can't pass for success if it was not."""
        if not self.stream.is_closed:
            self.stream.cut()
            try:
                async with asyncio.timeout(LAST_BYTES):
                    await self.stream.wait_closed()
            except TimeoutError:
                self.stream.abort()


@dataclass(frozen=True)
class TunnelOptions:
    """The OPTIONS of a command."""

    via: str | None = None
    overrides: Overrides = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    host: str
    port: str | int
    source: str
    choices: TunnelOptions = TunnelOptions()
    context: DialContext = field(default_factory=DialContext)
    guest: bool = False
    # A listener's own refusal, which gets its record like any other.
    refusal: Failure | None = None


@dataclass(frozen=True)
class Plan:
    label: str
    ways: tuple[Hops, ...]
    settings: Supervise
    target_login: Bastion = field(default_factory=Bastion)
    # `direct`, only because nothing says otherwise.
    implicit: bool = False
    guest: bool = False

    @classmethod
    def of(cls, config: Config, route: Route) -> "Plan":
        return cls(route.label, route.ways, config.supervise.over(route.overrides), route.target_login)

    def under(self, defaults: TunnelOptions, choices: TunnelOptions) -> "Plan":
        return replace(self, settings=self.settings.over(defaults.overrides).over(choices.overrides))


def named_plan(config: Config, via: str) -> Plan:
    if route := config.route_named(via):
        return Plan.of(config, route)
    try:
        hops = parse_hops(via)
    except ValueError as error:
        raise Failure(Cause.BAD_REQUEST, f"Bad route: {error}.") from None
    return Plan(",".join(map(str, hops)) or DIRECT, (hops,), config.supervise)


def make_plan(
    config: Config, defaults: TunnelOptions, target: Address, choices: TunnelOptions, guest: bool = False
) -> Plan:
    via = choices.via if choices.via is not None or guest else defaults.via
    if via is not None:
        plan = named_plan(config, via)
    elif route := config.route_for(target):
        plan = Plan.of(config, route)
    elif config.routes or guest:
        advice = "Ask its owner to add one." if guest else f"Add one to {config.path}, or pass --via."
        raise Failure(Cause.NO_ROUTE, f"None of jumpd's [[routes]] matches {target}. {advice}")
    else:
        plan = Plan(DIRECT, ((),), config.supervise, implicit=True)
    return replace(plan, guest=guest).under(defaults, choices)
