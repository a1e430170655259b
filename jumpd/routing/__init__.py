"""From a request to a plan, and from a plan to hops, as ssh_config says."""
