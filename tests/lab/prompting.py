"""Stand-ins for bastions that can't be had here: those that ask a person something, and old ones."""

import asyncio
import threading

import asyncssh
from asyncssh.constants import MSG_USERAUTH_REQUEST
from asyncssh.packet import SSHPacket

from .util import Endpoint, keygen

SECRET = "sésame 492817"
CODE_PROMPT = "Verification code: "
PUSH_NOTICE = "Approve the push on your phone"
APPROVAL_LINK = "https://login.example/a/1f2e"


class _Session(asyncssh.SSHServer):
    def __init__(self, bastion):
        self._bastion = bastion

    def connection_made(self, conn):
        self._conn = conn
        self._bastion.connections.append(conn)

    async def begin_auth(self, username):
        if self._bastion.kind != "approval":
            return True
        self._bastion.challenges += 1
        self._conn.send_auth_banner(f"# One more check.\x1b[2J\r\n# To go on, visit: {APPROVAL_LINK}\n")
        if await self._bastion.verdicts.get():
            return False
        self._conn.send_auth_banner("The request was turned down.\n")
        raise asyncssh.PermissionDenied("access denied")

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
    """`kind` is totp, password, push, or approval, which is a banner and a wait as in Tailscale's check mode.

    `challenges` counts the codes asked for, or the pushes sent.
    """

    address = "127.0.0.1"
    _session = _Session

    def _options(self):
        return {"server_host_keys": [str(self.host_keys[0].path)]}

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
            server_factory=lambda: self._session(self),
            gss_host=None,
            config=None,
            login_timeout=0,
            **self._options(),
        )

    def answer_push(self, approved):
        self._loop.call_soon_threadsafe(self.verdicts.put_nowait, approved)

    async def _stop(self):
        self._server.close()
        for conn in self.connections:
            conn.abort()
            await conn.wait_closed()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()  # It was waiting for a verdict.

    def close(self):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class _OldSession(asyncssh.SSHServer):
    def __init__(self, bastion):
        self._bastion = bastion

    def connection_made(self, conn):
        self._bastion.connections.append(conn)
        process = conn.process_packet

        def note_algorithm(kind, number, packet):
            copy = SSHPacket(packet.get_remaining_payload())
            if kind == MSG_USERAUTH_REQUEST and [copy.get_string() for _ in range(3)][2] == b"publickey":
                copy.get_boolean()
                self._bastion.offered_as.append(copy.get_string().decode())
            return process(kind, number, packet)

        conn.process_packet = note_algorithm

    def public_key_auth_supported(self):
        return True

    def validate_public_key(self, username, key):
        return True

    validate_ca_key = validate_public_key

    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        if dest_port in self._bastion.refusals:
            raise asyncssh.ChannelOpenError(*self._bastion.refusals[dest_port])
        if dest_host != "127.0.0.1":
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, "open failed")
        return True


class OldBastion(PromptingBastion):
    """Acts as OpenSSH 7.4 does, going by its source. It takes any key, and notes its algorithm.

    It lists only SHA-1 for RSA though it takes SHA-2, and calls a name that it can't resolve prohibited.
    """

    _session = _OldSession

    def __init__(self, lab, version="OpenSSH_7.4"):
        self._version, self.offered_as = version, []
        # By port, the code and the reason with which to refuse a forward.
        self.refusals = {}
        super().__init__(lab)

    def _options(self):
        return super()._options() | {
            "server_version": self._version,
            "signature_algs": ["ssh-ed25519", "ssh-rsa"],
        }


class BoastingBastion(OldBastion):
    """Announces a second host key that it does not hold, and signs the proof with another."""

    def _options(self):
        held, claimed = (asyncssh.generate_private_key("ecdsa-sha2-nistp256") for _ in range(2))
        (pair,) = asyncssh.load_keypairs(held)
        pair.public_data = claimed.public_data
        return {"server_host_keys": [str(self.host_keys[0].path), pair], "send_server_host_keys": True}
