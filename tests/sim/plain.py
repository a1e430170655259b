"""The control: the same scenario with plain ssh, which has no pings, and no timeouts but the kernel's."""

import asyncio
from dataclasses import replace

from jumpd.core.address import Address
from jumpd.core.causes import Failure

from . import ssh
from .stage import Stage


class Plain(Stage):
    """Each caller has one SSH connection for each hop of the first way, or on `direct` a bare socket."""

    def __init__(self, scenario):
        # jumpd promises to replay what a target drops, so the control is spared that.
        super().__init__(replace(scenario, target_drops=0))
        self._tasks = []

    def run(self):
        self.invite_callers()
        self.play()
        return self

    def call(self, caller):
        super().call(caller)
        self._tasks.append(self.loop.create_task(self._carry(caller)))

    def _all_ended(self):
        return all(caller.eof_at or caller.stream.is_closed for caller in self.callers)

    async def _carry(self, caller):
        hops = {"direct": [], "chain": [self.first_hop, self.second_hop]}
        first, *rest = (
            *(Address(host, 22) for host in hops.get(self.scenario.way, [self.first_hop])),
            Address(*self.destination(caller)),
        )
        try:
            stream = await self._connect(first, caller)
            for address in rest:
                stream = await (await _log_in(stream)).open_tcp(address)
        except (OSError, Failure):
            caller.stream.abort()
            return
        caller.opened()
        ssh.splice(caller.stream, stream)

    async def _connect(self, address, caller):
        result = asyncio.Future()
        sock = self.laptop.connect(
            self.addresses(address.host)[0], address.port, self.client, result.set_result
        )
        if error := await result:
            raise OSError(error)
        sock.on_close.append(lambda: sock.error and caller.stream.abort())
        return sock


async def _log_in(stream):
    session, moved = ssh.Session(stream, "the hop"), asyncio.Event()
    session.moved.subscribe(moved.set)
    for step in range(1, ssh.LOGIN_ROUND_TRIPS + 1):
        session.send(ssh.LOGIN, step)
        while session.steps < step:
            if stream.is_closed:
                raise ConnectionResetError
            moved.clear()
            await moved.wait()
    return session
