#!/usr/bin/env bash
# Runs as root inside the machine of run_vm.sh, and nowhere else.
set -Eeuo pipefail
[[ $0 == /opt/trial/guest.sh ]] || { echo "Start this with run_vm.sh." >&2; exit 2; }
trap 'echo "Failed on line $LINENO: $BASH_COMMAND"; journalctl -n 40 --no-pager' ERR
cd /opt/trial

say() { printf '\n== %s\n' "$*"; }
has() { grep -E -- "$1"; }
soon() {
    for _ in {1..240}; do
        "$@" && return
        sleep 0.5
    done
    return 1
}
as() {
    local runtime
    runtime=/run/user/$(id -u "$1")
    setpriv --reuid "$1" --regid "$1" --init-groups --reset-env \
        env PYTHONPATH=/opt/trial/python XDG_RUNTIME_DIR="$runtime" "${@:2}"
}
fails() { ! "$@" 2>&1; }

# `manager` is the systemctl of the system or of a user, and `variables` what a trainer needs.
pid_of() { "${manager[@]}" show -P MainPID latentd.service; }
is_back() { "${manager[@]}" -q is-active latentd.service && [[ $(pid_of) != "$1" ]]; }

# Writes a dataset, and takes the rest of an epoch after each line of its input.
TRAINER='
import sys, numpy as np, latentd
cache = latentd.connect(timeout=200)
with cache.writer("acts") as writer:
    for key in range(64):
        writer.add({"x": np.full((64, 256), key, np.float32)}, key)
batches = iter(cache.dataset("acts").rows(16, framework="numpy"))
seen = [next(batches)["x"][:, 0].copy()]
print("reading", flush=True)
sys.stdin.read()
seen += [batch["x"][:, 0].copy() for batch in batches]
assert np.bincount(np.concatenate(seen).astype(int)).tolist() == [64] * 64
print("read each of 4096 rows once")
'

# outlives USER COMMAND...: a trainer must finish its epoch after the command has ended the daemon.
outlives() {
    local user=$1 pid trainer
    rm -f /tmp/go /tmp/said
    soon test -e /tmp/go | as "$user" env "${variables[@]}" python3 -c "$TRAINER" >/tmp/said &
    trainer=$!
    soon grep -qs reading /tmp/said
    pid=$(pid_of)
    "${@:2}" "$pid"
    soon is_back "$pid"
    touch /tmp/go
    wait "$trainer"
    has 'rows once' </tmp/said
}
reinstall() { dpkg -i latentd_*.deb; }
shorten_watchdog() {
    mkdir -p "$1/latentd.service.d"
    printf '[Service]\nWatchdogSec=8\n' >"$1/latentd.service.d/watchdog.conf"
}

say "The packages install"
systemctl --version | sed -n 1p
shorten_watchdog /etc/systemd/system
shorten_watchdog /etc/systemd/user
dpkg -i ./*.deb
manager=(systemctl) variables=()
systemctl is-enabled latentd.socket
systemd-analyze verify latentd.service latentd.socket
systemd-analyze security --threshold=20 latentd.service | tail -1
man -w latentd latentctl latentd.conf
useradd -m -G latentd member
useradd -m outsider

say "A member's first request starts the service, and others are kept out"
systemctl stop latentd.service
as member latentctl ls
systemctl is-active latentd.service
ps -o user=,cmd= -p "$(pid_of)" | has '^latentd '
ps -L -o comm=,cls= -p "$(pid_of)" | has 'latentd-fill +B'
fails as outsider latentctl ls | has 'group latentd'

say "A trainer outlives a kill, the watchdog and an upgrade"
outlives member kill -KILL
outlives member kill -STOP
outlives member reinstall
as member latentctl verify acts
as member latentctl compact acts

say "The configuration holds, and a mistake is named"
printf '\xef\xbb\xbfPage_Cache = 0\r\nmemory = 256MiB\r\n' >/etc/latentd/latentd.conf
systemctl restart latentd.service
latentctl status --json | has '"budget_bytes":268435456' >/dev/null
outlives member kill -KILL
echo 'memroy = 1G' >>/etc/latentd/latentd.conf
fails systemctl restart latentd.service
fails latentctl ls
soon systemctl -q is-failed latentd.socket
sed -i /memroy/d /etc/latentd/latentd.conf
systemctl restart latentd.service
as member latentctl ls | has acts

say "A store elsewhere"
install -d -o latentd -g latentd -m 700 /srv/latents
echo 'store = /srv/latents' >>/etc/latentd/latentd.conf
printf '[Service]\nReadWritePaths=/srv/latents\n' >/etc/systemd/system/latentd.service.d/store.conf
systemctl daemon-reload
systemctl restart latentd.service
outlives member kill -KILL
ls /srv/latents/datasets/acts

say "The journal"
journalctl --sync
journalctl -u latentd.service --no-pager -o cat | awk '!seen[$0]++'
journalctl -u latentd.service -o cat | has 'Watchdog timeout' >/dev/null
journalctl -u latentd.service -o cat -p info..info | has 'committed version 1' >/dev/null
journalctl -t latentd -o cat -p crit | has "line 3: 'memroy' is not a setting" >/dev/null

try_user_service() {
    as outsider systemctl --user daemon-reload
    as outsider systemctl --user enable --now latentd.socket
    fails as outsider systemctl --user -q is-active latentd.service
    outlives outsider kill -KILL
    outlives outsider kill -STOP
    ps -o user=,cmd= -p "$(pid_of)"
    ls /home/outsider/.local/share/latentd/datasets/acts
    as outsider systemctl --user disable --now latentd.socket
}

say "A user's own service, from the package"
loginctl enable-linger outsider
soon test -S "/run/user/$(id -u outsider)/bus"
manager=(as outsider systemctl --user)
variables=("LATENTD_SOCKET=/run/user/$(id -u outsider)/latentd/latentd.sock")
try_user_service

say "Purging the package stops the service, and keeps the datasets"
units=/home/outsider/.config/systemd/user
as outsider cp /usr/lib/systemd/user/latentd.{service,socket} "$units"
dpkg --purge latentd
fails pgrep -u latentd
ls /var/lib/latentd/datasets/acts

say "A user's own service, from the wheel"
sed -i 's|^ExecStart=latentd|ExecStart=/opt/trial/python/latentd/bin/latentd|' "$units/latentd.service"
try_user_service
journalctl --sync
journalctl --no-pager -o cat _UID="$(id -u outsider)" | has 'latentd|committed'

echo "All passed."
