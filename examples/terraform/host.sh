#!/bin/sh
# Stands in for a cloud. A host is an sshd on loopback, with new keys each time and the same port as before.
#   host.sh up NAME ID    start it, and describe it in .hosts/ID.json
#   host.sh down NAME
set -eu
umask 077
name=$2
dir=$PWD/.hosts/$name

if [ "$1" = down ]; then
    pid=$(cat "$dir/pid" 2>/dev/null) || exit 0
    # After a reboot, that number may be another program's.
    if ps -ww -o args= -p "$pid" | grep -qF "$dir/sshd_config"; then
        kill "$pid"
        while [ -e "$dir/pid" ]; do sleep 0.1; done
    fi
    exit 0
fi

mkdir -p "$dir"
rm -f "$dir/host_key" "$dir/login_key" "$dir/pid"
for key in host_key login_key; do ssh-keygen -q -t ed25519 -N '' -f "$dir/$key"; done
[ -s "$dir/port" ] ||
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])' >"$dir/port"
port=$(cat "$dir/port")

cat >"$dir/sshd_config" <<END
ListenAddress 127.0.0.1:$port
HostKey "$dir/host_key"
AuthorizedKeysFile "$dir/login_key.pub"
PidFile "$dir/pid"
SetEnv "HOME=$dir" HOST_NAME=$name
StrictModes no
PermitUserRC no
PasswordAuthentication no
KbdInteractiveAuthentication no
END
[ "$(id -u)" != 0 ] || mkdir -p -m 755 /run/sshd
"$(PATH=$PATH:/usr/sbin command -v sshd)" -f "$dir/sshd_config" -E "$dir/log"

# sshd has gone into the background, and writes this file once it listens.
tries=0
until [ -s "$dir/pid" ]; do
    [ $((tries += 1)) -le 100 ] || { cat "$dir/log" >&2; exit 1; }
    sleep 0.1
done

printf '{"address": "127.0.0.1", "port": %s, "user": "%s", "private_key": "%s"}\n' \
    "$port" "$(id -un)" "$(awk '{ printf "%s\\n", $0 }' "$dir/login_key")" >".hosts/$3.json"
