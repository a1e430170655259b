"""jumpd's real routing, link, target, tunnel and resume code, on a virtual clock and a simulated network.

One seed gives one scenario: a topology, a few callers and a fault. It is judged by a second run with plain
ssh's stand-in, and by the manual. `python -m tests.sim` runs many, and `python -m tests.sim --seed N`
prints one's timeline. Only TCP, sshd and the targets are stand-ins.
"""
