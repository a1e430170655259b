"""One bastion: its links, their group, the pool of all groups, and the dial budget."""
