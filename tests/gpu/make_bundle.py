"""make_bundle.py WHEEL BUILD FOLDER packs the GPU tests and benchmark with all that they need but
Python, PyTorch and the driver."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
PURE = ["tqdm", "pytest", "pytest-timeout"]
COMPILED = ["numpy", "ml_dtypes"]
TESTS = [
    "python/conftest.py",
    "python/ranks/test_gpu.py",
    "support/clips.py",
    "support/gpu_double.py",
    "support/support.py",
]
PROGRAMS = ["tests/gpu/test_cuda", "tests/copy_limit"]


def install(target, *arguments):
    subprocess.run(
        ["uv", "pip", "install", "-q", "--link-mode=copy", "--target", target, *arguments],
        check=True,
    )


def copy(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, folder)


def add_programs(build, bundle):
    for program in PROGRAMS:
        copy(build / program, bundle / "build/bench/tests")
    needed = subprocess.check_output(["ldd", build / PROGRAMS[0]], text=True)
    for name, path in re.findall(r"(\S+) => (/\S+)", needed):
        if not re.match(r"lib(c|m|dl|rt|pthread)\.so", name):
            copy(path, bundle / "lib")


def slim(folder):
    """Drops the packages' own tests, and keeps one copy of what each Python has alike."""
    for tests in list(folder.rglob("tests")):
        shutil.rmtree(tests, ignore_errors=True)
    seen = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        first = seen.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)
        if first != path:
            path.unlink()
            path.hardlink_to(first)


def main(wheel, build, folder):
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch) / "latentd-gpu"
        install(bundle / "site", "--no-deps", wheel)
        install(bundle / "site", f"--python-version={PYTHONS[0]}", *PURE)
        for version in PYTHONS:
            for package in COMPILED:
                flags = ["--no-deps", "--only-binary=:all:", f"--python-version={version}"]
                install(bundle / "spare" / version / package, *flags, package)
        slim(bundle / "spare")
        add_programs(build, bundle)
        for name in TESTS:
            copy(ROOT / "tests" / name, (bundle / "tests" / name).parent)
        for path in (ROOT / "tests/bench").glob("*.py"):
            copy(path, bundle / "tests/bench")
        copy(ROOT / "LICENSE", bundle)
        shutil.copy(ROOT / "tests/gpu/run_bundle.py", bundle / "run.py")
        folder.mkdir(parents=True, exist_ok=True)
        archive = folder / "latentd-gpu.tar.gz"
        subprocess.run(["tar", "-czf", archive, "-C", scratch, bundle.name], check=True)
    print(
        f"{archive}: {archive.stat().st_size / 1e6:.1f} MB. Unpack it, and run latentd-gpu/run.py."
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
