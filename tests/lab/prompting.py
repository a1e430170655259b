"""A bastion that asks a person something. A real sshd needs PAM, and so a real account, for that."""

import asyncio
import threading

import asyncssh

from .util import Endpoint, keygen

SECRET = "sésame 492817"
CODE_PROMPT = "Verification code: "
PUSH_NOTICE = "Approve the push on your phone"


class _Session(asyncssh.SSHServer):
    def __init__(self, bastion):
        self._bastion = bastion

    def connection_made(self, conn):
        self._bastion.connections.append(conn)

    def password_auth_supported(self):
        return self._bastion.kind == "password"

    def validate_password(self, username, password):
        self._bastion.challenges += 1
        return password == SECRET

    def kbdint_auth_supported(self):
        return self._bastion.kind != "password"

    def get_kbdint_challenge(self, username, lang, submethods):
        self._bastion.challenges += 1
        if self._bastion.kind == "push":
            return "", PUSH_NOTICE, "", []
        return "", "", "", [(CODE_PROMPT, False)]

    async def validate_kbdint_response(self, username, responses):
        if self._bastion.kind == "push":
            return await self._bastion.verdicts.get()
        return list(responses) == [SECRET]

    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return dest_host == "127.0.0.1"


class PromptingBastion(Endpoint):
    """`kind` is totp, password or push. `challenges` counts the codes asked for, or the pushes sent."""

    address = "127.0.0.1"

    def __init__(self, lab, kind="totp"):
        self.kind, self.host = kind, lab.local
        self.challenges = 0
        self.connections = []
        self.verdicts = asyncio.Queue()
        self.host_keys = [keygen(lab.folder("prompting") / "host_key")]
        self._sock = lab.local.listen()
        self.port = self._sock.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        lab._own(self)

    async def _listen(self):
        self._server = await asyncssh.listen(
            sock=self._sock,
            server_factory=lambda: _Session(self),
            server_host_keys=[str(self.host_keys[0].path)],
            gss_host=None,
            config=None,
        )

    def answer_push(self, approved):
        self._loop.call_soon_threadsafe(self.verdicts.put_nowait, approved)

    async def _stop(self):
        self._server.close()
        for conn in self.connections:
            conn.abort()
            await conn.wait_closed()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
