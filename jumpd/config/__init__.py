"""What the user wrote: the config file and ssh_config."""
