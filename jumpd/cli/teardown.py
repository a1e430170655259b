"""`jumpd close`, `keys` and `logout`. None of them starts a daemon."""

import json
from typing import Any

import click

from jumpd.cli.shared import ask, config_option, console, json_option, print_json, program_name, table
from jumpd.control import private_runs
from jumpd.control.client import CommandError, caller_fields, say
from jumpd.core.text import counted, printable, span


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@config_option
def close(ids: tuple[str, ...], config: str | None) -> None:
    """Cut tunnels, by the ids that `status` shows."""
    # Split at white space, so that a quoted "$(...)" with an id to a line works too.
    if not (wanted := " ".join(ids)).split():
        raise click.UsageError("the ID is empty; `jumpd status` shows them")
    reply: dict[str, list[Any]] = {"closed": [], "errors": []}
    for session in private_runs.sessions(config):
        session.request("close", {"ids": wanted})
        reply["closed"] += json.loads(session.receive()["json"])["closed"]
    closed = {tunnel["id"] for tunnel in reply["closed"]}
    if rest := [one for one in wanted.split() if one.lower() not in closed]:
        more = json.loads(ask(config, "close", {"ids": " ".join(rest)})["json"])
        reply = {key: reply[key] + more[key] for key in reply}
    for tunnel in reply["closed"]:
        whose = f" for {program_name(tunnel['client'])}" if tunnel["client"] else ""
        click.echo(printable(f"closed {tunnel['id']} to {tunnel['target']}{whose}"))
    if reply["errors"]:
        for error in reply["errors"][:-1]:
            say(f"jumpd: {error}")
        raise CommandError(reply["errors"][-1])


@click.command()
@click.option("--remove", metavar="FINGERPRINT", help="Drop this key.")
@json_option
@config_option
def keys(remove: str | None, as_json: bool, config: str | None) -> None:
    """List or drop the keys from `add-key`."""
    op, fields = ("list_keys", {}) if remove is None else ("remove_key", {"fingerprint": remove})
    found = json.loads(ask(config, op, fields)["json"])
    if as_json:
        print_json({"keys": found})
    elif remove is not None:
        click.echo(f"removed {found[0]['fingerprint']}; links that it logged in to last until `jumpd logout`")
    elif found:
        rows = [[one["fingerprint"], one["type"], span(one["left_seconds"]), one["comment"]] for one in found]
        console().print(table("FINGERPRINT TYPE LEFT COMMENT", rows))
    else:
        click.echo("The daemon has no keys from `jumpd add-key`.")


@click.command()
@click.argument("hop")
@click.option("--now", is_flag=True, help="Cut its open tunnels at once.")
@config_option
def logout(hop: str, now: bool, config: str | None) -> None:
    """Close a bastion's links, and stop redialling it.

    Open tunnels may finish, and the next tunnel logs in afresh. HOP may also be a route's name, or hops
    joined by commas.
    """
    reply = ask(config, "logout", caller_fields() | {"hop": hop, "now": "1" if now else ""})
    text = f"logged out of {reply['links']}"
    if count := int(reply["tunnels"]):
        tunnels = counted(count, "tunnel")
        text += f", and cut {tunnels}" if now else f"; {tunnels} may finish first (--now cuts at once)"
    click.echo(printable(text, 2000))
