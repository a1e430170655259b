# Save this as group_vars/all/jumpd.yml, and leave your other variables as they are.
$ways
# `jumpd setup ansible` has just written these scripts. They run ssh with Ansible's arguments and with
#   $arguments
ansible_ssh_executable: $ssh
ansible_scp_executable: $scp
ansible_sftp_executable: $sftp
# Longer than jumpd's own deadlines, so that you see its cause and not a bare timeout.
ansible_ssh_timeout: $timeout
