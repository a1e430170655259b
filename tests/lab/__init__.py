"""Real sshds, clients and network faults, for tests, benchmarks and soak runs. Linux only.

Start at `Lab`, which makes everything else and tears it all down. Traffic stays on loopback or inside
namespaces that have no way out, and nothing touches the user's own keys, agent or daemon.
"""

from .daemon import JUMPD, Jumpd, Stream
from .host import Host
from .lab import Lab
from .network import Network
from .proxy import Proxy
from .server import Server, echo, echoes
from .sshd import Sshd
from .terraform import Terraform, remote_exec
from .tools import need
from .util import Key, free_port, keygen, read_all, receive, wait_for

__all__ = [
    "JUMPD",
    "Host",
    "Jumpd",
    "Key",
    "Lab",
    "Network",
    "Proxy",
    "Server",
    "Sshd",
    "Stream",
    "Terraform",
    "echo",
    "echoes",
    "free_port",
    "keygen",
    "need",
    "read_all",
    "receive",
    "remote_exec",
    "wait_for",
]
