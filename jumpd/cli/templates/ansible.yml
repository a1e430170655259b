# $place
# That suits the project in which this was printed. Ansible reads one of group_vars/all/, all.yml and all.yaml.
$ways
# `jumpd setup ansible` has just written these scripts. They run ssh with Ansible's arguments and with
#   $arguments
ansible_ssh_executable: $ssh
ansible_scp_executable: $scp
ansible_sftp_executable: $sftp
