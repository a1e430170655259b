"""The error for a tunnel, forward, key or link that the daemon does not have."""

from collections.abc import Mapping

from jumpd.control.client import CommandError
from jumpd.core.text import nearest, printable


def no_such(what: str, wanted: str, choices: Mapping[str, str], listing: str) -> CommandError:
    """`choices` has the words for each name that exists, and `listing` is the command that shows them."""
    known = {name.lower(): words for name, words in choices.items()}
    wanted = wanted[:300].lower()
    match = next((name for name in known if wanted and wanted in name), None) or nearest(wanted, known)
    fix = f"did you mean {known[match]}?" if match else f"see `{listing}`"
    return CommandError(printable(f"{what}; {fix}", 600))
