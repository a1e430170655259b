"""Shows the daemon's notices for an open tunnel without writing over a full-screen program.

ssh puts the terminal in raw mode for a remote shell, and a line of ours would then land in the middle
of vim or tmux. So in raw mode a hold rings the bell and takes over the terminal's title until it ends.
The sequences are xterm's, which tmux follows for its pane's title.
"""

import os

from jumpd.control.client import say
from jumpd.control.messages import Message

_PUSH_TITLE, _POP_TITLE, _BELL = "\x1b[22;2t", "\x1b[23;2t", "\a"
# tmux's status line shows only a title's first 21 characters, so these go before the daemon's text.
_HEADLINES = {"held": "held: ", "login_needed": "login needed: ", "silent": "press a key: "}
MAX_TITLE = 240


class Notices:
    def __init__(self, fd: int = 2) -> None:
        self.fd, self._title_pushed = fd, False
        # What comes before the tunnel opens, such as a link to approve a login, must be read in full.
        self.tunnel_open = False

    def show(self, notice: Message) -> None:
        text = notice["text"]
        event = notice.get("event", "")
        raw = self.tunnel_open and is_raw(self.fd) and os.environ.get("TERM") != "dumb"
        if event == "resumed" or not raw:
            self.restore_title()
        else:
            push = "" if self._title_pushed else _PUSH_TITLE
            self._title_pushed = True
            self._write(push + _title(f"jumpd: {_HEADLINES.get(event, '')}{text}") + _BELL)
        if not raw:
            say(f"jumpd: {text}", self.fd)

    def restore_title(self) -> None:
        if self._title_pushed:
            self._title_pushed = False
            # Cleared first, since some terminals keep no stack of titles.
            self._write(_title("") + _POP_TITLE)

    def close(self) -> None:
        self.restore_title()
        os.close(self.fd)

    def _write(self, sequences: str) -> None:
        """In one call, so that ssh's output can't come between."""
        try:
            os.write(self.fd, sequences.encode())
        except OSError:
            return


def is_raw(fd: int) -> bool:
    import termios

    try:
        return not termios.tcgetattr(fd)[3] & termios.ICANON
    except termios.error:
        return False


def _title(text: str) -> str:
    """Only printable ASCII, since a control character would end the sequence and the rest would show."""
    return "\x1b]2;" + "".join(one if " " <= one <= "~" else "?" for one in text[:MAX_TITLE]) + "\a"
