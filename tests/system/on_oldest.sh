#!/usr/bin/env bash
# Runs a command where the only glibc is RHEL 8's, and the only Python that of `./dev oldest`.
set -euo pipefail
top=$(realpath "$(dirname "$0")/../..")
sysroot=$top/build/old-glibc/$(uname -m)-conda-linux-gnu/sysroot
python=$top/build/oldest-python
mkdir -p "$HOME/.cache"
exec bwrap --die-with-parent --ro-bind "$sysroot/usr" /usr --ro-bind "$sysroot/lib64" /lib64 \
    --symlink lib64 /lib --ro-bind /etc /etc --dev-bind /dev /dev --bind /proc /proc \
    --ro-bind /sys /sys --bind /tmp /tmp --bind "${TMPDIR:-/tmp}" "${TMPDIR:-/tmp}" \
    --bind "$HOME/.cache" "$HOME/.cache" --bind "$top" "$top" \
    --setenv PATH "$python/bin" --setenv LD_LIBRARY_PATH "$python/lib" --unsetenv VIRTUAL_ENV "$@"
