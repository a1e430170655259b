"""The mark that hides the block which `jumpd setup ssh` prints, so that ssh shows each host's own way."""

# The block does not apply to an ssh that has this variable in its environment.
MARK = "JUMPD_OWN_WAY"
# Set for a host's own ProxyCommand. An ssh inside it is supervised, but no route or --via may move it.
AS_HOP = "JUMPD_AS_HOP"
# The block's `Match !exec` runs this.
MARK_TEST = f"printenv {MARK}"
