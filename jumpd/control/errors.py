"""How a command fails."""


class CommandError(Exception):
    """Ends a command with one line on stderr and an exit status."""

    def __init__(self, text: str, status: int = 1) -> None:
        super().__init__(text)
        self.status = status


class NotRunning(CommandError):
    """No daemon listens on the control socket."""


class Refused(CommandError):
    """The daemon has answered the request with an error."""


class Closed(CommandError):
    """The daemon closed the control connection, or died."""


class Stalled(CommandError):
    """The daemon is there, and does not answer."""


class Unusable(CommandError):
    """A socket that we may not use, or that is another user's."""


class NotServed(CommandError):
    """The daemon leaves an adopted host to ssh, with the stream untouched. An empty text is not printed."""
