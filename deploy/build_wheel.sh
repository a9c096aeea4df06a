#!/usr/bin/env bash
# Builds a wheel that carries its C libraries. `./dev wheel` installs what this needs.
# Usage: build_wheel.sh FOLDER [FOLDERS WITH THE HEADERS OF CUDA AND NCCL]
#
# The machine's own compiler builds it against conda-forge's copy of an old glibc. Four libraries
# come from there too, because Debian's builds of them ask for a newer one. The rest stay Debian's:
# those are the ones that are tested, and only its xxHash chooses AVX2 at run time.
set -euo pipefail
GLIBC=2.28

mkdir -p "$1"
out=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$0")/.."
arch=$(uname -m) prefix=$PWD/build/old-glibc build=build/wheel platform=()

if [[ ! -f $prefix/lib/pkgconfig/libsystemd.pc ]] && command -v micromamba >/dev/null; then
    micromamba create -y -p "$prefix" -c conda-forge "sysroot_linux-${arch/x86_64/64}=$GLIBC" \
        jansson libnuma 'libsystemd0>=257' libuv
    # That package has no files for building.
    ln -sf libsystemd.so.0 "$prefix/lib/libsystemd.so"
    printf '%s\n' 'Name: libsystemd' 'Description: systemd' 'Version: 257' \
        "Libs: -L$prefix/lib -lsystemd" >"$prefix/lib/pkgconfig/libsystemd.pc"
fi

if [[ -d $prefix ]]; then
    sysroot=$prefix/$arch-conda-linux-gnu/sysroot
    export CC="gcc --sysroot=$sysroot -B$sysroot/usr/lib64 -idirafter /usr/include"
    export LDFLAGS="-L$sysroot/usr/lib64 -L$sysroot/lib64 -Wl,-rpath-link,$prefix/lib:$sysroot/lib64"
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
    build+=-$GLIBC platform=(--plat "manylinux_${GLIBC/./_}_$arch" --only-plat)
fi

python -m build --wheel --no-isolation -Csetup-args="-Dtoolkit_include=${2:-}" \
    -Cbuild-dir="$build" --outdir "$scratch" .
# meson-python names the Python that built it, and the extension keeps to 3.10's stable ABI.
python -m wheel tags --remove --python-tag cp310 "$scratch"/*.whl
LD_LIBRARY_PATH=$prefix/lib auditwheel repair "${platform[@]}" --wheel-dir "$out" "$scratch"/*.whl
