"""`jumpd connect`: hands stdin and stdout to the daemon, and waits to hear how the tunnel ended."""

import _socket
import os
import stat
from _collections_abc import Callable

from jumpd.cli import ssh_args
from jumpd.control.client import Session, caller_fields, rights, say
from jumpd.control.errors import Closed, CommandError, Stalled
from jumpd.control.finder import reach
from jumpd.control.hangup import HungUp, OutliveTerminal, peer_closed
from jumpd.control.messages import Message, is_stream
from jumpd.control.notices import Notices

USAGE = (
    "jumpd connect [--via ROUTE] [--dead-after D] [--wait D] [--resume D] [--helper bastion|target] "
    "[--target-user NAME] [--adopt ALIAS] [--quiet] [--fdpass] HOST [PORT]"
)
_WITH_VALUE = (
    "--via",
    "--dead-after",
    "--wait",
    "--resume",
    "--helper",
    "--target-user",
    "--adopt",
    "--hosts",
    "--config",
)
_FLAGS = ("--fdpass", "--quiet")


class _LeftToSsh(Exception):
    """The daemon won't carry an adopted host, and has not touched the stream."""


def main(arguments: list[str]) -> None:
    for fd in (0, 1, 2):
        try:
            os.fstat(fd)
        except OSError:  # Otherwise the control socket would get this number.
            os.open(os.devnull, os.O_RDWR)
    try:
        status = connect(parse(arguments))
    except CommandError as error:
        status, fdpass = error.status, "--fdpass" in arguments
        if isinstance(error, Closed) and not fdpass:  # The stream may have begun.
            say(f"jumpd: {error}")
        else:
            _refuse(f"jumpd: {error}", fdpass=fdpass)
    except KeyboardInterrupt:
        status = 130
    os._exit(status)  # Nothing is buffered, and a copying thread may be stuck reading a terminal.


def parse(arguments: list[str]) -> Message:
    fields: Message = {}
    places: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, has_value, value = argument.partition("=")
        if argument == "--":
            places += rest
        elif argument in _FLAGS:
            fields[argument[2:]] = "1"
        elif name in _WITH_VALUE:
            if (given := value if has_value else next(rest, None)) is None:
                raise CommandError(f"{name} needs a value; usage: {USAGE}", 2)
            fields[name[2:].replace("-", "_")] = given
        elif argument.startswith("-"):
            raise CommandError(f"{argument[:80]!r} is neither an option nor a host; usage: {USAGE}", 2)
        else:
            places.append(argument)
    if len(places) not in (1, 2):
        raise CommandError(f"give a host, and a port unless it is 22; usage: {USAGE}", 2)
    return fields | dict(zip(("host", "port"), places, strict=False))


def _stderr_discarded() -> bool:
    return os.path.samestat(os.fstat(2), os.stat(os.devnull))


def _refuse(reason: str, *, fdpass: bool) -> None:
    """Say why there will be no stream."""
    say(reason)
    if _stderr_discarded():
        from jumpd.cli.in_stream import tell

        tell(reason, fdpass=fdpass)


def connect(fields: Message) -> int:
    """Carry the tunnel, and return the exit status."""
    if "port" not in fields:
        from jumpd.cli.own_way import callers_port

        port = callers_port()
        fields |= {"port": port} if port else {"port": "22", "port_assumed": "1"}
    return _adopt(fields) if "adopt" in fields else _connect(fields)


def _adopt(fields: Message) -> int:
    """Keep the way that the calling ssh has to this host: through the daemon, or else without it."""
    from jumpd.cli.own_way import OwnWay

    own = OwnWay.of_caller(fields["adopt"], fields["port"])
    if (own.host.lower(), own.port) != (fields["host"].lower(), fields["port"]):
        raise CommandError(
            f"without jumpd, ssh takes {own.alias} for {own.host} port {own.port}, and not {fields['host']} "
            f"port {fields['port']}, as with CanonicalizeHostname; "
            "use `jumpd setup ssh --hosts '*'`, which leaves such a host alone",
            2,
        )
    if own.control_path_needs_jump:
        raise CommandError(
            f"through jumpd, {own.alias} would share its ControlPath with any {own.host} behind another "
            "bastion; write the ControlPath as ~/.ssh/%r@%n:%p, or print `jumpd setup ssh` again",
            2,
        )
    # A host's own ProxyUseFdpass now applies to us. `ssh -G` hides it beside a ProxyJump, but only
    # under that setting does ssh give a ProxyCommand a socket.
    if stat.S_ISSOCK(os.fstat(1).st_mode) and (own.jump or own.settings.get("proxyusefdpass") == "yes"):
        fields["fdpass"] = "1"
    if own.jump or own.command:  # If jumpd can't serve, ssh still has this way to the host.
        fields["may_leave"] = "1"
    if own.is_named_in(fields.get("hosts", "")):
        fields["own.named"] = "1"
    if own.settings.get("batchmode") == "yes":
        fields["terminal"] = ""
    try:
        return _connect(fields | own.fields())
    except _LeftToSsh as reason:
        if str(reason) and "quiet" not in fields:
            say(f"jumpd: leaving {own.alias} to plain ssh, unsupervised: {reason}")
    from jumpd.cli.step_aside import step_aside

    return step_aside(own, fdpass="fdpass" in fields)


def _first_reply(session: Session) -> Message:
    message = session.receive()
    if message["kind"] == "left":
        session.wait_closed()  # By then the daemon has closed its copies of our descriptors.
        raise _LeftToSsh(message["text"])
    return message


def _connect(fields: Message) -> int:
    quiet = bool(fields.pop("quiet", ""))
    if os.isatty(2) and not quiet:
        fields["progress"] = "1"
    try:
        session = reach(fields.pop("config", None), start=True)
    except CommandError as error:
        raise (_LeftToSsh(error) if "may_leave" in fields else error) from None
    notices = Notices()
    session.on_notice = (lambda notice: None) if quiet else notices.show
    try:
        return _carry(session, fields, notices)
    except HungUp:
        return HungUp.status
    finally:
        notices.restore_title()


def _carry(session: Session, fields: Message, notices: Notices) -> int:
    if "fdpass" in fields:
        return _pass_socket(session, fields)
    if _stderr_discarded():
        fields["muffled"] = "1"
    copy_in, copy_out = _needs_copying(0), _needs_copying(1)
    # Once the output has been ended, only the input is left to show that the client is there.
    with OutliveTerminal(lambda: not is_stream(0) or peer_closed(1 if is_stream(1) else 0)):
        if not (copy_in or copy_out):
            return _hand_over(session, fields, notices, 0, 1)
        from jumpd.cli.copying import Copier

        copier = Copier(copy_in=copy_in, copy_out=copy_out)
        if "adopt" not in fields:
            copier.read_input()
        try:
            status = _hand_over(session, fields, notices, copier.source, copier.sink, copier.read_input)
        except Closed:
            copier.finish(whole=False)
            raise
        copier.finish(whole=status == 0)
        return status


def _needs_copying(fd: int) -> bool:
    """The daemon gets only sockets, and the pipes of an ssh.

    It can't wait on a file, and must not touch a terminal. Any other program's pipe could stall it, since
    Linux locks a pipe for the whole of a splice(2).
    """
    mode = os.fstat(fd).st_mode
    try:
        return not (stat.S_ISSOCK(mode) or (stat.S_ISFIFO(mode) and ssh_args.is_ssh(ssh_args.of_parent())))
    except OSError:
        return True


def _hand_over(
    session: Session,
    fields: Message,
    notices: Notices,
    source: int,
    sink: int,
    taken: Callable[[], None] = lambda: None,
) -> int:
    # The daemon may make them non-blocking, which our copies share, and so may a shell's.
    blocking = [fd for fd in (source, sink) if os.get_blocking(fd)]
    session.request("connect", caller_fields() | fields, (source, sink))
    try:
        message = _first_reply(session)
        notices.tunnel_open = True
        taken()
        while message["kind"] != "end":
            if message["kind"] == "eof" and stat.S_ISFIFO(os.fstat(sink).st_mode):
                os.set_blocking(sink, sink in blocking)
                os.dup2(os.open(os.devnull, os.O_WRONLY), sink)
            message = session.receive(patiently=True)
    except Stalled as error:
        from jumpd.cli.in_stream import break_off

        say(f"jumpd: {error}")
        session.send({"op": "gave_up"})
        break_off(source, sink)
        return error.status
    finally:
        for fd in blocking:
            os.set_blocking(fd, True)
    if message["text"]:
        say(message["text"])
    return int(message["status"])


def _pass_socket(session: Session, fields: Message) -> int:
    if not stat.S_ISSOCK(os.fstat(1).st_mode):
        raise CommandError("--fdpass needs a socket on stdout; set `ProxyUseFdpass yes` in ssh_config", 2)
    for_ssh, for_daemon = _socket.socketpair()
    session.request("connect", caller_fields() | fields, (for_daemon.fileno(), for_daemon.fileno()))
    message = _first_reply(session)
    if message["kind"] == "end":
        _refuse(message["text"], fdpass=True)
        return int(message["status"])
    _socket.socket(fileno=os.dup(1)).sendmsg([b"\0"], rights((for_ssh.fileno(),)))
    return 0
