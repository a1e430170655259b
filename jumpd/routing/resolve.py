"""From a route as written to a chain of hops: [bastions] over ssh_config over the defaults."""

import hashlib
import os
import re
import shlex
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace

from jumpd.config.schema import DEFAULT_SSH, Bastion, Config
from jumpd.control.paths import user_name
from jumpd.core.address import Address, parse_target
from jumpd.core.causes import Cause, Failure
from jumpd.core.routes import MAX_HOPS, HopName, Hops, parse_hops
from jumpd.report.metrics import DYNAMIC
from jumpd.routing.ssh_config import Settings, SshConfig
from jumpd.ssh.context import DialContext, identity
from jumpd.ssh.hop import Chain, Hop, HostKeyRules, LoginRules, Proxy

USUAL_KEYS = tuple(f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa", "ed25519_sk", "ecdsa_sk"))
_SSH_USUAL_KEYS = {*USUAL_KEYS, "~/.ssh/id_dsa", "~/.ssh/id_xmss"}
_POLICIES = {"true": "strict", "false": "off", "ask": "accept-new", "accept-new": "accept-new"}
_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
_METHODS = {
    "publickey": "pubkeyauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
    "password": "passwordauthentication",
}
# Going on without one of these would trust or reach something other than ssh does.
_REFUSED = ("KnownHostsCommand", "RevokedHostKeys", "BindInterface")
_LACKING = ("PKCS11Provider", "GSSAPIAuthentication", "HostbasedAuthentication")
_OURSELVES = re.compile(r"(?:^|[\s/\"'])jumpd[\"']?\s+(?:--config[ =]\S+\s+)?connect\b(.*)")
_OFF = (None, "none", "no", "false")


class Resolver:
    def __init__(self, listener: Callable[[], Address | None]) -> None:
        self._listener = listener
        self.ssh_config = SshConfig()

    async def chain(self, config: Config, hops: Hops, context: DialContext, pending: Hops = ()) -> Chain:
        """As with `ssh -J`, only the first hop brings a ProxyJump or ProxyCommand of its own.

        `pending` are the hops whose own way there is being worked out.
        """
        chain: Chain = ()
        for name in hops:
            # `Host *` sends the bastion through itself, or through us. Either means: go straight there.
            if any(_same(name, other) for other in pending):
                break
            hop, before = await self._hop(
                config, name, config.bastions.get(name.host.lower()), context, not chain
            )
            if self._is_our_listener(config, hop) and not chain:
                continue
            if len(pending) > MAX_HOPS:
                raise Failure(
                    Cause.BAD_REQUEST, f"{name} is over {MAX_HOPS} ProxyJumps deep. Shorten the chain."
                )
            chain += (*await self.chain(config, before, context, (*pending, name)), hop)
        return chain

    async def target(self, config: Config, target: Address, login: Bastion, context: DialContext) -> Hop:
        """The target as one more hop. The tunnel's route leads there, whatever ssh_config says."""
        hop, _ = await self._hop(config, HopName(target.host), login, context, first=False)
        return replace(hop, address=Address(target.host, hop.address.port), is_target=True)

    def _is_our_listener(self, config: Config, hop: Hop) -> bool:
        ours = (self._listener(), config.listen.ssh or DEFAULT_SSH)
        return (
            not hop.proxy
            and hop.address.loopback
            and any(one and one.port == hop.address.port for one in ours)
        )

    async def _hop(
        self, config: Config, name: HopName, bastion: Bastion | None, context: DialContext, first: bool
    ) -> tuple[Hop, Hops]:
        own = bastion or Bastion()
        asked = HopName(own.host or name.host, name.user or own.user, name.port or own.port)
        env = {**context.env, **dict(own.env)}
        settings = await self.ssh_config.ask(config.ssh_config, asked, env, identity(env))
        try:
            view = _View(asked, own, settings, env)
            hop = view.hop(str(name))
            if not first:
                return hop, ()
            command = own.proxy_command or view.one("proxycommand")
            if command in (None, "none"):
                jump = None if own.proxy_command else view.one("proxyjump")
                return hop, parse_hops(jump) if jump else ()
            assert command is not None
            if ours := _OURSELVES.search(command):
                return hop, _our_way(config, name, hop.address, view.expand(ours[1]))
            if view.one("proxyusefdpass") == "yes" and not own.proxy_command:
                raise ValueError("jumpd can't honour ProxyUseFdpass; give it a proxy_command that copies")
            command = view.expand(command, quote=True)
            return replace(hop, proxy=Proxy(command, identity(env, command), own.env, env, context.cwd)), ()
        except ValueError as error:
            raise Failure(Cause.BAD_REQUEST, f"The settings for {name} can't be used: {error}.") from None


def _same(one: HopName, other: HopName) -> bool:
    ports_agree = None in (one.port, other.port) or one.port == other.port
    return one.host.lower() == other.host.lower() and ports_agree


def _our_way(config: Config, name: HopName, address: Address, arguments: str) -> Hops:
    """The hops that `jumpd connect` would take to a hop whose ProxyCommand it is."""
    via = re.search(r"--via[ =]+[\"']?([^\s\"']+)", arguments)
    route = config.route_named(via[1]) if via else config.route_for(address)
    if route is None:
        return parse_hops(via[1]) if via else ()
    # A route's own bastions match its patterns more often than not, and are not behind each other.
    for hops in route.ways:
        for index, hop in enumerate(hops):
            if _same(hop, name):
                return hops[:index]
    return route.ways[0]


class _View:
    """One host's settings, read as ssh reads them."""

    def __init__(self, asked: HopName, own: Bastion, settings: Settings, env: Mapping[str, str]) -> None:
        self._asked, self._own, self._settings, self._env = asked, own, settings, env
        self._address = parse_target(self.one("hostname") or asked.host, self.one("port") or asked.port or 22)
        self._user = self.one("user") or asked.user or user_name()

    def one(self, keyword: str) -> str | None:
        return self._settings.get(keyword, [None])[0]

    def _list(self, keyword: str) -> tuple[str, ...] | None:
        return tuple(value.split(",")) if (value := self.one(keyword)) else None

    def expand(self, text: str, *, quote: bool = False) -> str:
        if "%" not in text:
            return text  # The tokens cost a look-up of the user, which may go to a directory server.
        local, (host, port) = socket.gethostname(), self._address
        jump = self.one("proxyjump") or ""
        tokens = {
            "C": hashlib.sha1(f"{local}{host}{port}{self._user}{jump}".encode()).hexdigest(),
            "d": os.path.expanduser("~"),
            "h": self.one("hostname") or self._asked.host,
            "i": str(os.geteuid()),
            "j": jump,
            "k": self.one("hostkeyalias") or self._asked.host,
            "L": local.partition(".")[0],
            "l": local,
            "n": self._asked.host,
            "p": str(port),
            "r": self._user,
            "u": user_name(),
        }

        def value(found: re.Match[str]) -> str:
            if found[1] == "%":
                return "%"
            if found[1] not in tokens:
                raise ValueError(f"%{found[1]} is not a token; write %% for a percent sign")
            return shlex.quote(tokens[found[1]]) if quote else tokens[found[1]]

        return re.sub("%(.?)", value, text)

    def _path(self, text: str) -> str:
        text = re.sub(r"\$\{(\w+)\}", lambda found: self._env.get(found[1], "").replace("%", "%%"), text)
        return os.path.expanduser(self.expand(text))

    def hop(self, name: str) -> Hop:
        for keyword in _REFUSED:
            if self.one(keyword.lower()) not in _OFF:
                raise ValueError(
                    f"jumpd can't honour {keyword}; unset it for this host, or set ssh_config = false"
                )
        kinds = ("kexalgorithms", "ciphers", "macs", "hostkeyalgorithms")
        return Hop(
            name=name,
            bastion=self._own.name or DYNAMIC,
            address=self._address,
            user=self._user,
            host_keys=self._host_keys(),
            login=self._login(),
            algorithms=tuple((kind, names) for kind in kinds if (names := self._list(kind))),
            family=_FAMILIES.get(self.one("addressfamily") or "", socket.AF_UNSPEC),
            bind=self.one("bindaddress"),
            max_age=self._own.max_age,
        )

    def _files(self, keyword: str, default: str) -> tuple[str, ...]:
        # `ssh -G` joins these with spaces and no quotes, so a new path is known by its start.
        paths = re.split(r" (?=[/~])", self.one(keyword) or default)
        return tuple(os.path.expanduser(path) for path in paths if path not in ("none", os.devnull))

    def _host_keys(self) -> HostKeyRules:
        files = self._own.known_hosts
        remember = True
        if files is None:
            files = self._files("userknownhostsfile", "~/.ssh/known_hosts")
            remember = bool(files)
            files += self._files("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
        policy = _POLICIES.get(self.one("stricthostkeychecking") or "ask", "strict")
        if self.one("nohostauthenticationforlocalhost") == "yes" and self._address.loopback:
            policy = "off"
        return HostKeyRules(
            policy=self._own.host_key_policy or policy,
            files=files,
            alias=self.one("hostkeyalias"),
            remember=remember,
            ca_algorithms=self._list("casignaturealgorithms"),
            least_rsa_bits=self._least_rsa_bits(),
        )

    def _least_rsa_bits(self) -> int:
        return int(self.one("requiredrsasize") or 1024)

    def _agent(self) -> str | None:
        if self._own.identity_agent:
            return "" if self._own.identity_agent == "none" else self._own.identity_agent
        agent = self.one("identityagent")
        if agent is None or agent in ("SSH_AUTH_SOCK", "$SSH_AUTH_SOCK"):
            return None
        if re.fullmatch(r"\$\w+", agent):
            return self._env.get(agent[1:], "")
        return "" if agent == "none" else self._path(agent)

    def _login(self) -> LoginRules:
        files = self._own.identity_files
        listed = self._settings.get("identityfile", USUAL_KEYS)
        usual = files is None and len(listed) >= len(USUAL_KEYS) and set(listed) <= _SSH_USUAL_KEYS
        if files is None:
            files = tuple(self._path(path) for path in listed if path != "none")
        methods = self._list("preferredauthentications") or _METHODS
        return LoginRules(
            identity_files=files,
            usual_files=usual,
            certificate_files=tuple(map(self._path, self._settings.get("certificatefile", ()))),
            identities_only=self.one("identitiesonly") == "yes",
            agent=self._agent(),
            key_algorithms=self._list("pubkeyacceptedalgorithms") or self._list("pubkeyacceptedkeytypes"),
            methods=tuple(
                m for m in methods if m in _METHODS and self.one(_METHODS[m]) not in ("no", "false")
            ),
            lacking=tuple(keyword for keyword in _LACKING if self.one(keyword.lower()) not in _OFF),
            least_rsa_bits=self._least_rsa_bits(),
        )
