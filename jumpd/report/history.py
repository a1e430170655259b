"""How tunnels ended: a JSON object to a line, in two files of bounded size that daemons share."""

import dataclasses
import json
import os
from datetime import datetime
from typing import Any

from jumpd.core.causes import Outage, Record

VERSION = 1
MAX_FILE = 1 << 20

_TYPES = {field.name: field.type for field in dataclasses.fields(Record)}


def file_in(state: str) -> str:
    return os.path.join(state, "history.jsonl")


def line(record: Record) -> str:
    return json.dumps({"version": VERSION} | {name: getattr(record, name) for name in _TYPES}) + "\n"


def _outage(said: dict[str, Any]) -> Outage:
    began, ended = said["began_at"], said["ended_at"]
    for moment in (began, ended or began):
        datetime.fromisoformat(moment).astimezone()
    hop, bastion, avoided = str(said["hop"]), str(said["bastion"]), bool(said.get("avoided"))
    return Outage(hop=hop, bastion=bastion, began_at=began, ended_at=ended or None, avoided=avoided)


def parse(text: str | bytes) -> Record | None:
    """None for a torn line. Fields that a later version added are passed over."""
    try:
        fields = {key: value for key, value in json.loads(text).items() if key in _TYPES}
        outages = [_outage(one) for one in fields.pop("outages", ())]
        record = Record(**fields, outages=outages)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None
    client, alias, run = (fields.pop(key, None) for key in ("client", "alias", "run"))
    fits = (isinstance(value, str if _TYPES[key] is str else (int, float)) for key, value in fields.items())
    named = (
        isinstance(client, dict)
        and isinstance(client.get("pid"), int)
        and isinstance(client.get("name"), str)
    )
    optional = (client is None or named) and isinstance(alias, str | None) and isinstance(run, int | None)
    return record if all(fits) and optional else None


def read(state: str) -> list[Record]:
    """Oldest first."""
    records: list[Record] = []
    for path in (file_in(state) + ".1", file_in(state)):
        try:
            with open(path, "rb") as file:
                records += filter(None, map(parse, file.read(4 * MAX_FILE).splitlines()))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
    return records
