#!/usr/bin/env bash
# Builds the Debian packages from a copy of the source. `./dev deb` installs what this needs.
# Usage: build_deb.sh FOLDER [FOLDERS WITH THE HEADERS OF CUDA AND NCCL]
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1")
export TOOLKIT_INCLUDE=${2:-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$(dirname "$0")/.."
mkdir "$scratch/latentd"
cp -r README.md meson.build meson_options.txt client daemon deploy docs examples proto tests \
    deploy/debian "$scratch/latentd"
cd "$scratch/latentd"

# The version has one home, which is meson.build.
version=$(sed -n "s/^  version: '\(.*\)',$/\1/p" meson.build)
cat >debian/changelog <<EOF
latentd ($version) unstable; urgency=medium

  * Release $version.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date -R -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")
EOF
PATH=/usr/sbin:/usr/bin:/sbin:/bin DEB_BUILD_OPTIONS="noautodbgsym ${DEB_BUILD_OPTIONS:-}" \
    dpkg-buildpackage --build=binary --no-sign
cp ../*.deb "$out"
