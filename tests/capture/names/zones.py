"""A private zone that only the bastion's name server has, a public one, and a program for each resolver."""

import sys
from pathlib import Path

from tests.lab import need, wait_for
from tests.lab.office import Office

# Each of these prints a line for each argument: the name, and its sorted IPv4 addresses.
_GLIBC = """
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def find(name):
    try:
        return sorted({one[4][0] for one in socket.getaddrinfo(name, 0) if one[0] == socket.AF_INET})
    except socket.gaierror as error:
        return ["missing" if error.errno == socket.EAI_NONAME else error.strerror]
for name, found in zip(sys.argv[1:], ThreadPoolExecutor(200).map(find, sys.argv[1:])):
    print(name, *found)
"""
_C_ARES = """
import pycares, queue, socket, sys
channel, results = pycares.Channel(event_thread=True), queue.Queue()
for name in sys.argv[1:]:
    channel.getaddrinfo(name, None, lambda *said, name=name: results.put((name, *said)), socket.AF_INET)
for _ in sys.argv[1:]:
    name, result, error = results.get()
    found = sorted({node.addr[0].decode() for node in result.nodes}) if result else []
    print(name, *(found or ["missing" if error == pycares.errno.ARES_ENOTFOUND else error]))
"""
_MUSL = r"""
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        struct addrinfo *found = 0, hints = {.ai_socktype = SOCK_STREAM};
        int error = getaddrinfo(names[i], 0, &hints, &found);
        printf("%s %s", names[i], error == EAI_NONAME ? "missing" : error ? gai_strerror(error) : "");
        for (; found; found = found->ai_next)
            if (found->ai_family == AF_INET)
                printf(" %s", inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
        puts("");
    }
}
"""
_GO = """
package main
import ("fmt"; "io"; "net"; "net/http"; "os"; "strings")
func main() {
    lines := make(chan string)
    for _, name := range os.Args[1:] {
        go func(name string) {
            line := name
            if strings.HasPrefix(name, "http") {
                response, err := http.Get(name)
                if err != nil { panic(err) }
                body, _ := io.ReadAll(response.Body)
                lines <- strings.TrimSpace(string(body))
                return
            }
            found, err := net.LookupIP(name)
            if err != nil && err.(*net.DNSError).IsNotFound { line += " missing" }
            for _, ip := range found { if ip.To4() != nil { line += " " + ip.String() } }
            lines <- line
        }(name)
    }
    for range os.Args[1:] { fmt.Println(<-lines) }
}
"""
MANY = 150
LONG_TEXTS = [f"{number}{'x' * 200}" for number in range(10)]
SEARCH = "search corp.test home.test"


class Zones(Office):
    def __init__(self, lab):
        super().__init__(lab, targets=2)
        self.other, self._built = self.network.targets[1], {}
        inside, public = self.target.address, self.public.address
        private = {
            "app": inside,
            "split": inside,
            "two": [inside, self.other.address],
            "pub": inside,
            "kdc": inside,
        }
        # The address of a neighbour of the client's, and one that a public name has too.
        private |= {"clash": public, "shared": "192.0.2.9"}
        private |= {f"p{number}": f"10.201.7.{number}" for number in range(MANY)}
        self.server = self.serve(
            self.other.host,
            {f"{name}.corp.test": found for name, found in private.items()} | {"ssh.example.test": inside},
            "cname=alias.corp.test,app.corp.test",
            "host-record=six.corp.test,fd00::5",
            "srv-host=_kerberos._tcp.corp.test,kdc.corp.test,88",
            "mx-host=corp.test,app.corp.test",
            *(f"txt-record=long.corp.test,{text}" for text in LONG_TEXTS),
        )
        self.bastion.host.set_resolv_conf(f"nameserver {self.server}\n")
        self.bastion.host.set_hosts({"inhosts.corp.test": inside})
        names = dict.fromkeys(["www.example.test", "ssh.example.test", "printer.home.test"], public)
        names |= dict.fromkeys(["split.corp.test", "pub.corp.test"], public) | {
            "shared.example.test": "192.0.2.9",
            "mail.example.test": "192.0.2.25",
        }
        names |= {f"q{number}.example.test": f"198.51.100.{number}" for number in range(MANY)}
        self.local_server = self.serve(
            self.network.direct_target().host, names, "txt-record=example.test,public"
        )
        self.resolv_conf()

    def resolv_conf(self, more=SEARCH):
        self.client.set_resolv_conf(f"nameserver {self.local_server}\n{more}\n")

    def serve(self, host, names, *more):
        folder = self.lab.folder("dnsmasq")
        lines = [
            "no-resolv",
            "no-hosts",
            "local=/#/",
            "user=root",
            "pid-file=",
            f"log-facility={folder}/log",
            *more,
        ]
        for name, found in names.items():
            lines += [f"host-record={name},{one}" for one in ([found] if isinstance(found, str) else found)]
        (folder / "conf").write_text("\n".join(lines) + "\n")
        host.spawn([need("dnsmasq"), "-k", "-C", folder / "conf"])
        wait_for(
            lambda: (folder / "log").exists() and "cleared cache" in (folder / "log").read_text(),
            what="dnsmasq",
        )
        return host.address

    def program(self, resolver):
        """The command line of a look-up by that resolver, less the names."""
        if resolver in ("glibc", "c-ares"):
            source = _GLIBC if resolver == "glibc" else _C_ARES
            return ["env", f"PYTHONPATH={need('clients')}", sys.executable, "-c", source]
        if resolver not in self._built:
            folder = self.project({"main.c": _MUSL, "main.go": _GO})
            build = [need("musl-gcc"), "-static", "-o", "program", "main.c"]
            if resolver == "go":
                build = [need("go"), "build", "-o", "program", "main.go"]
            env = {"CGO_ENABLED": "0", "GOCACHE": Path(need("clients")).with_name("go-cache")}
            self.lab.local.run(build, cwd=folder, env=env, check=True, timeout=120)
            self._built[resolver] = [folder / "program"]
        return self._built[resolver]


def table(done):
    assert done.returncode == 0, done.stderr
    return {name: sorted(found) for name, *found in map(str.split, done.stdout.splitlines())}
