# $place
# That suits the project in which this was printed. Ansible reads one of group_vars/all/, all.yml and all.yaml.
# Each host keeps its own ProxyJump or ProxyCommand, also when you change them later.
$ways# `synchronize` runs ssh by itself, and so goes round jumpd. Under `jumpd run` it does not, and this file is not needed.
# `jumpd setup ansible` has just written these scripts. They run ssh with Ansible's arguments and with
#   $arguments
ansible_ssh_executable: $ssh
ansible_scp_executable: $scp
ansible_sftp_executable: $sftp
