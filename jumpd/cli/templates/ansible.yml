# Save this as group_vars/all/jumpd.yml, or under the group whose hosts are behind the bastion.
ansible_ssh_common_args: >-
  $arguments
# Longer than jumpd's own deadlines, so that you see its cause and not a bare timeout.
ansible_ssh_timeout: $timeout
