"""What `jumpd run` tells capture."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from jumpd.core.address import Address
from jumpd.core.selection import Selection


class Orders(NamedTuple):
    selection: Selection
    control_path: str
    # The run's own ports, which are never taken.
    own_ports: Collection[Address]
    # The route whose far end gives a taken name its meaning. None if that is this machine.
    route_of: Callable[[str], str | None]
