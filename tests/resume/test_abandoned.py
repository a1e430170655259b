"""A helper hears of the streams that it should drop, even if the link that tells it fails as well."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from jumpd.core.causes import Cause, Failure
from jumpd.net.clock import Clock
from jumpd.net.multiplexer import Multiplexer
from jumpd.net.tasks import Tasks
from jumpd.resume.protocol import Announcement
from jumpd.resume.session import HelperSession
from jumpd.ssh.master.channels import MuxChannel


@pytest.mark.parametrize(
    ("end", "left"), [(None, ["2"]), (Failure(Cause.BASTION_CLOSED, "It was reset."), ["1", "2"])]
)
def test_a_name_is_kept_until_sshd_has_confirmed_it(end, left):
    async def tell():
        channel = MuxChannel(Multiplexer(SimpleNamespace(full=True)), b"")

        async def open_unix(path):
            return channel

        link = SimpleNamespace(
            session=SimpleNamespace(host_key=""), lease=lambda _: nullcontext(), open_unix=open_unix
        )
        session = HelperSession(Announcement("/socket", "secret", "proof", 1), None, link, Clock(), Tasks())
        session.abandoned = ["1"]
        telling = asyncio.create_task(session.tell_abandoned(link))
        await asyncio.sleep(0)
        assert channel.unsent
        session.abandoned = [*session.abandoned, "2"]
        channel.abort(end)
        await telling
        return session.abandoned

    assert asyncio.run(tell()) == left
