"""An ordinary user on a `Network`'s client, with a private network behind the bastion.

Only the bastion knows `app.internal` and `db.internal`. The client's own name server is on `public`,
a host that it reaches with no bastion.
"""

import functools
import http.server
import os
import shlex
import socket
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from .daemon import JUMPD
from .host import as_user
from .site import NOBODY, ROOT
from .tools import CACHE, need
from .util import wait_for

AS_NOBODY = as_user(NOBODY)
INSIDE = "10.201.0.0/24"


def forbidding(syscall, error="EPERM"):
    """The start of a command line for a program that may not make this system call."""
    return [sys.executable, "-P", Path(__file__).with_name("forbid.py"), syscall, error]


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        with suppress(FileNotFoundError):
            os.lchown(path, NOBODY, NOBODY)


def show_programs(host):
    """Python and the tools may be under root's home. On this host alone, anyone can reach those folders."""
    closed = {}
    for path in {Path(one).resolve() for one in (sys.base_prefix, sys.prefix, ROOT, CACHE)}:
        shut = [folder for folder in path.parents if not folder.stat().st_mode & stat.S_IXOTH]
        if shut and path.exists():
            closed.setdefault(shut[-1], []).append(path)
    for number, (folder, paths) in enumerate(closed.items()):
        cover = host.dir / f"cover{number}"
        steps = [["mkdir", cover], ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", cover]]
        for path in sorted(paths):
            place = cover / path.relative_to(folder)
            steps += [["mkdir", "-p", place], ["mount", "--bind", path, place]]
        steps.append(["mount", "--move", cover, folder])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        host.run(["sh", "-c", f"umask 022; {script}"], check=True)


class _Files(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass


class Office:
    def __init__(self, lab, config="", targets=1):
        self.lab, self.network = lab, lab.network(targets=targets)
        self.client, self.bastion = self.network.client, self.network.bastions[0]
        self.target, self.public = self.network.targets[0], self.network.direct_target()
        self.bastion.host.set_hosts(dict.fromkeys(["app.internal", "db.internal"], self.target.address))
        self.names = {"www.example.test": self.public.address}
        self.client.set_resolv_conf(f"nameserver {self.public.address}\n")
        self._serve_names()
        lab.dir.chmod(0o711)
        show_programs(self.client)
        self.jumpd = lab.jumpd(config, start=False)
        self.home = self.jumpd.home
        self.key = self.home / ".ssh/id_ed25519"
        self.via = ["--via", self.bastion.hop]

    def _serve_names(self):
        sock = self.public.host.socket(type=socket.SOCK_DGRAM)
        sock.bind((self.public.address, 53))
        sock.settimeout(0.2)

        def serve():
            while sock.fileno() >= 0:
                with suppress(OSError):
                    wire, asker = sock.recvfrom(4096)
                    reply = dns.message.make_response(dns.message.from_wire(wire), recursion_available=True)
                    [question] = reply.question
                    address = self.names.get(question.name.to_text(omit_final_dot=True))
                    if not address:
                        reply.set_rcode(dns.rcode.NXDOMAIN)
                    elif question.rdtype == dns.rdatatype.A:
                        reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", address))
                    sock.sendto(reply.to_wire(), asker)

        threading.Thread(target=serve, daemon=True).start()

    def project(self, files):
        """A folder of the user's, from {path: text}."""
        folder = self.lab.folder("project")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        give_away(folder)
        return folder

    def as_user(self, argv, wait=True, env=None, **kw):
        give_away(self.home)
        env = (
            self.jumpd.env | {"USER": "nobody", "LOGNAME": "nobody", "CHECKPOINT_DISABLE": "1"} | (env or {})
        )
        kw = {"cwd": self.home, "uid": NOBODY} | kw
        if wait:
            return self.client.run(argv, env=env, **{"timeout": 120} | kw)
        return self.client.spawn(argv, env=env, **kw)

    def run(self, *arguments, under=(), **kw):
        """`jumpd run`, as the user."""
        return self.as_user([*under, JUMPD, "run", *arguments], **kw)

    def ssh(self, destination, *command):
        """A command line that names no bastion and no jumpd."""
        options = [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
            "BatchMode=yes",
        ]
        login = ["-i", str(self.key), "-l", self.lab.user]
        return [
            need("ssh"),
            "-F",
            "/dev/null",
            *(f"-o{one}" for one in options),
            *login,
            destination,
            *command,
        ]

    def web(self, host, folder, port=80):
        """Serve a folder over HTTP."""
        handler = functools.partial(_Files, directory=folder)
        return self.lab.server(lambda sock: handler(sock, sock.getpeername(), None), host, port)

    def postgres(self):
        """Start PostgreSQL on the target. Returns a function that runs a query there."""
        host, folder, programs = self.target.host, self.project({}), Path(need("postgres")).parent
        show_programs(host)
        create = [programs / "initdb", "--no-sync", "-A", "trust", "-U", "admin", folder / "data"]
        host.run([*AS_NOBODY, *create], cwd=folder, check=True, timeout=120)
        with (folder / "data/pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {INSIDE} trust\n")
        serve = [programs / "postgres", "-F", "-D", folder / "data", "-h", host.address, "-k", folder]
        # System V shared memory would outlast a server that is killed.
        host.spawn(
            ["unshare", "--ipc", *AS_NOBODY, *serve, "-c", "dynamic_shared_memory_type=mmap"],
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )

        def query(sql):
            argv = [programs / "psql", "-h", folder, "-U", "admin", "-Atc", sql, "postgres"]
            return host.run(argv).stdout.strip()

        wait_for(lambda: query("select 1"), 30, "PostgreSQL to start")
        return query
