#!/usr/bin/env bash
# Installs the Debian packages in a virtual machine without a network, and tries the units under its
# systemd. It needs root, x86-64, debootstrap, qemu-system-x86, e2fsprogs and 3 GB in WORK, where
# the Debian system is kept for the next run.
# Usage: ./dev deb && ./dev wheel && tests/system/run_vm.sh dist WORK
set -euo pipefail
here=$(dirname "$(realpath "$0")")
dist=$(realpath "$1")
mkdir -p "$2"
cd "$2"

packages=systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,linux-image-cloud-amd64
packages+=,python3,procps,man-db,bash-completion,libuv1,liblmdb0,libprotobuf-c1,libjansson4,libinih1,liburing2,libnuma1
[[ -e root/vmlinuz ]] || debootstrap --variant=minbase --include="$packages" bookworm root

rm -rf root/opt/trial
mkdir -p root/opt/trial
cp "$dist"/*.deb "$here/guest.sh" root/opt/trial
"$here/../../.venv/bin/uv" pip install -q --python-version 3.11 --link-mode copy --compile-bytecode \
    --target root/opt/trial/python "$dist"/latentd-*.whl
cat >root/etc/systemd/system/trial.service <<'EOF'
[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=exec
ExecStart=/opt/trial/guest.sh
StandardOutput=file:/dev/ttyS1
EOF

trap 'rm -f disk.img' EXIT
mkfs.ext4 -qF -d root disk.img 4G
timeout 1200 qemu-system-x86_64 -accel tcg -cpu max -m 2G -nic none -display none \
    -no-reboot -serial file:boot.log -serial file:trial.log \
    -drive file=disk.img,format=raw,if=virtio -kernel root/vmlinuz -initrd root/initrd.img \
    -append 'root=/dev/vda rw console=ttyS0 panic=-1 systemd.unit=trial.service'
cat trial.log
grep -q '^All passed' trial.log
