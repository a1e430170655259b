"""A client, bastions and targets in network namespaces, with a faultable link at each `x`.

             link            link_to(i)                      last_leg(i)
    client ───x─── outside ───x─── bastions[i] ─── inside ───x─── targets[i]
                      └───────x─── direct_target()

With `chain=True` the bastions stand in a row, and only the first is on the outside:

    outside ───x─── bastions[0] ─── between ───x─── bastions[1] ─── inside
           link_to(0)                   inner_link, link_to(1)

Outside is 10.200.0.0/24, inside is 10.201.0.0/24, and the subnets between are 10.202.N.0/24. Every
network uses the same addresses, as real private networks do. None is joined to the real machine.
"""

import time

from .link import Subnet


class Network:
    def __init__(self, lab, bastions, targets, chain, delay_ms, bastion_options, target_options):
        self._lab = lab
        self.client = lab.namespace()
        self._outside = Subnet(lab.namespace, "10.200.0")
        self._inside = Subnet(lab.namespace, "10.201.0")
        self.link = self._outside.attach(self.client, dials=True, delay_ms=delay_ms)

        self.bastions = []
        front = self._outside
        for i in range(bastions):
            self.bastions.append(self._add_sshd(front, bastion_options))
            back = Subnet(lab.namespace, f"10.202.{i}") if chain and i < bastions - 1 else self._inside
            back.attach(self.bastions[i].host, dials=True)
            if chain:
                front = back
        self.inner_link = self.link_to(1) if chain else None
        self.targets = [self._add_sshd(self._inside, target_options) for _ in range(targets)]

    def link_to(self, i=0):
        return self.bastions[i].host.links[0]

    def last_leg(self, i=0):
        return self.targets[i].host.links[0]

    def direct_target(self, **sshd_options):
        """Add an sshd that the client reaches across `link`, with no bastion."""
        return self._add_sshd(self._outside, sshd_options)

    def load_balancer(self, *bastions):
        """The address of one that sends each new connection to the next of these."""
        return self._outside.balance(*(one.address for one in bastions))

    def change_client_address(self):
        self.link.change_address()
        return self.client.address

    def sleep_client(self, seconds):
        """Shut the laptop's lid. It wakes with its network already up."""
        self.client.freeze_processes()
        self.link.silence()
        time.sleep(seconds)
        self.link.restore()
        self.client.thaw_processes()

    def flap(self, times, down=5, up=2):
        for _ in range(times):
            self.link.silence()
            time.sleep(down)
            self.link.restore()
            time.sleep(up)

    def power_off(self, sshd):
        """The links go first, so that no FIN or RST gets out as the host's processes and connections die."""
        for link in sshd.host.links:
            link.set_power(False)
        sshd.host.kill_processes()
        sshd.host.abort_connections()

    def power_on(self, sshd):
        sshd.start()
        for link in sshd.host.links:
            link.set_power(True)

    def reboot(self, sshd):
        self.power_off(sshd)
        self.power_on(sshd)

    def _add_sshd(self, subnet, options):
        host = self._lab.namespace()
        host.client = self.client
        subnet.attach(host)
        return self._lab.sshd(host, **options)
