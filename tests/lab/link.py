"""Subnets, and the faults on a host's link to one.

    host ── middle box ── router

Every link has a middle box of its own. Packets are dropped and queued there, so both ends see what they
would on a real network: silence and delay, with no local error and no early back-pressure.
"""

import os
import re

from . import cable

_RULES = """
table ip faults {
    set fresh { type ipv4_addr . inet_service . ipv4_addr . inet_service; flags dynamic; size 65535; }
    chain power { type filter hook forward priority 0; }
    chain outage { type filter hook forward priority 1; }
    chain flows { type filter hook forward priority 2; }
    chain loss { type filter hook forward priority 3; }
    chain mtu { type filter hook forward priority 4; }
}
"""
_FLOW = "ip saddr . tcp sport . ip daddr . tcp dport"

# `ufw limit` blocks a connection if five others came in the 30 s before it, and counts a blocked one twice.
# Connections take five slots in turn, so one that finds its slot still occupied is a sixth.
_SLOT = """
    set seen{n} {{ type ipv4_addr; flags dynamic, timeout; timeout 30s; }}
    chain slot{n} {{ ip saddr @seen{n} meta mark set 1; update @seen{n} {{ ip saddr }}; }}
"""
_UFW_LIMIT = f"""
table ip ufw {{
    {"".join(_SLOT.format(n=n) for n in range(5))}
    chain note {{ numgen inc mod 5 vmap {{ {", ".join(f"{n}: goto slot{n}" for n in range(5))} }}; }}
    chain fresh {{ jump note; meta mark 1 jump note; meta mark 1 counter reject; }}
    chain guard {{
        type filter hook forward priority 5; iifname far tcp flags & (syn | ack) == syn jump fresh;
    }}
}}
"""


class Subnet:
    """A /24 behind one router. Its hosts have no default route, so they reach only each other."""

    def __init__(self, new_namespace, prefix):
        self._new_namespace, self._prefix = new_namespace, prefix
        self._last_number = 9
        self.links = []
        self.router = self._new_box()
        self.router.ip(
            "link set lo up", f"addr add {prefix}.1/32 dev lo", f"route add unreachable {prefix}.0/24"
        )

    def attach(self, host, dials=False, delay_ms=0):
        """Give `host` an address here. `dials` says that it opens connections rather than takes them."""
        link = Link(self, self._new_box(), host, dials, delay_ms)
        self.links.append(link)
        host.links.append(link)
        host.address = host.links[0].address
        return link

    def balance(self, *addresses):
        """A new address, whose connections go to these in turn, as through a load balancer."""
        front, turns = self.new_address(), ", ".join(f"{n}: {one}" for n, one in enumerate(addresses))
        rule = f"ip daddr {front} dnat to numgen inc mod {len(addresses)} map {{ {turns} }}"
        chain = f"chain front {{ type nat hook prerouting priority 0; {rule}; }}"
        self.router.configure(["nft", "-f", "-"], f"table ip balancer {{\n{chain}\n}}\n")
        self.router.ip(f"route add {front} dev port1")  # Proxy ARP answers only for what has a route.
        return front

    def new_address(self):
        self._last_number += 1
        return f"{self._prefix}.{self._last_number}"

    def _new_box(self):
        box = self._new_namespace(forwards_only=True)
        box.sysctl("net.ipv4.ip_forward", 1)
        return box


class Link:
    def __init__(self, subnet, box, host, dials, delay_ms):
        self._subnet, self._box, self._dials = subnet, box, dials
        self._device, self._port = f"eth{len(host.links)}", f"port{len(subnet.links)}"
        self.host = host
        self.address = subnet.new_address()
        cable.join(box, "near", host, self._device)
        self._line = cable.join(box, "far", subnet.router, self._port, delay_ms)
        box.ip(
            cable.up("near"),
            cable.up("far"),
            f"route add {self.address} dev near",
            "route add default dev far",
        )
        subnet.router.ip(cable.up(self._port), f"route add {self.address} dev {self._port}")
        host.ip(cable.up(self._device), f"addr add {self.address}/24 dev {self._device}")

    def silence(self):
        """Drop every packet, both ways."""
        self._set("outage", "drop")

    def silence_outward(self):
        """Drop what this link's host sends. What it is sent still arrives."""
        self._set("outage", f"ip saddr {self.address} drop")

    def drop_new(self):
        """Drop SYNs, as a tightened firewall does. Open flows go on."""
        self._set("outage", "tcp flags & (syn | ack) == syn drop")

    def reject_new(self):
        """Answer SYNs with ICMP's "port unreachable", as a firewall does."""
        self._set("outage", "tcp flags & (syn | ack) == syn reject")

    def restore(self):
        """End `silence`, `drop_new` or `reject_new`. A limit stays, and so do dropped flows."""
        self._set("outage")

    def drop_flows(self):
        """Drop the open flows for good, as a NAT that has forgotten them does. New ones work."""
        remember = f"tcp flags & syn == syn add @fresh {{ {_FLOW} }}"
        self._set("flows", remember, f"{_FLOW} != @fresh drop", first="flush set ip faults fresh")

    def reset(self):
        """Reset the open flows at once, idle ones too: the end that dialled gets a RST. New ones work."""
        if not self._dials:
            self.host.abort_connections("src", self.address)
            return
        for link in self._subnet.links:
            if link is not self:
                link.host.abort_connections("dst", self.address)

    def limit(self, bits_per_second):
        """Limit each direction, behind a queue of 200 ms or 32 KiB, whichever is more. None lifts it."""
        # The old queue goes first. A packet in it that is larger than the new burst would block it for good.
        disciplines = ["pfifo limit 10000"]
        if bits_per_second:
            rate = int(bits_per_second) // 8
            disciplines.append(
                f"tbf rate {rate * 8}bit burst {max(3200, rate // 200)} limit {max(32768, rate // 5)}"
            )
        commands = "".join(
            f"qdisc replace dev {device} root {one}\n" for device in ("near", "far") for one in disciplines
        )
        self._box.configure(["tc", "-batch", "-"], commands)

    def delay(self, milliseconds):
        """Change the round trip of a link that was made with one."""
        os.write(self._line.stdin.fileno(), f"{milliseconds / 2000}\n".encode())

    def lose(self, share):
        """Drop this share of the packets at random, both ways."""
        self._set("loss", f"numgen random mod 10000 < {round(share * 10000)} drop")

    def drop_large(self, *, sent, over=1400):
        """Drop the large packets that the host sends, or else those it receives, as a wrong MTU does."""
        self._set("mtu", f"iifname {'near' if sent else 'far'} meta length > {over} drop")

    def pass_large(self):
        self._set("mtu")

    def limit_connections(self):
        """Guard the host as `ufw limit` does. The count is right for one client address."""
        self._box.configure(["nft", "-f", "-"], _UFW_LIMIT)

    def blocked(self):
        """How many connections `limit_connections` has rejected."""
        rules = self._box.run(["nft", "list", "chain", "ip", "ufw", "fresh"], check=True).stdout
        return int(re.search(r"counter packets (\d+)", rules)[1])

    def change_address(self):
        """Move the host to a new address. Whatever is sent to the old one vanishes."""
        old, self.address = self.address, self._subnet.new_address()
        self._subnet.router.ip(f"route add {self.address} dev {self._port}")
        self._box.ip(f"route add {self.address} dev near", f"route replace blackhole {old}")
        self.host.ip(
            f"addr del {old}/24 dev {self._device}", f"addr add {self.address}/24 dev {self._device}"
        )
        self.host.address = self.host.links[0].address

    def prefer_new_address(self):
        """New connections leave from another address, as after docking a laptop. The old one still works."""
        new = self._subnet.new_address()
        self._subnet.router.ip(f"route add {new} dev {self._port}")
        self._box.ip(f"route add {new} dev near")
        route = f"route replace {new.rpartition('.')[0]}.0/24 dev {self._device} src {new}"
        self.host.ip(f"addr add {new}/32 dev {self._device}", route)
        return new

    def set_power(self, on):
        """Kept apart from `silence`, so that a reboot does not end an outage."""
        self._set("power", *([] if on else ["drop"]))

    def _set(self, chain, *rules, first=""):
        """Replace a chain's rules in one transaction."""
        script = [_RULES, first, f"flush chain ip faults {chain}"]
        script += [f"add rule ip faults {chain} {rule}" for rule in rules]
        self._box.configure(["nft", "-f", "-"], "\n".join(script) + "\n")
