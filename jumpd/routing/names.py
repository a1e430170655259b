"""Which route a name belongs to, when no port is known yet."""

from jumpd.config.schema import Config
from jumpd.core.patterns import any_covers
from jumpd.core.routes import DIRECT


def usual_port(config: Config, name: str) -> int:
    """A port by which the first route that covers the name is chosen."""
    return next(
        (route.ports[0] if route.ports else 0 for route in config.routes if any_covers(route.targets, name)),
        0,
    )


def far_route(config: Config, via: str | None, name: str, *, has_server: bool = False) -> str | None:
    """The route's label, or None if the name means what it means on this machine."""
    routes = (route for route in config.routes if any_covers(route.targets, name))
    route = next(routes, None) if via is None else config.route_named(via)
    is_far = bool(route.ways[0]) if route else (via or DIRECT).strip().lower() != DIRECT
    return (route.label if route else via or DIRECT) if is_far or has_server else None
