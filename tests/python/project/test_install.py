"""Each way to install, tried outside the checkout, and the demo."""

import importlib.metadata
import os
import re
import sys

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT, run, stop_embedded

import latentd

pytestmark = pytest.mark.timeout(600)

# Most of an installation's time would go into optimising.
QUICK_BUILD = ["-Doptimization=0", "-Ddebug=false"]


def lend_torch(environment):
    """Links PyTorch and what it needs into an environment, which takes less time than a copy."""
    (target,) = environment.glob("lib/*/site-packages")
    names, seen = ["torch"], set()
    while names:
        package = importlib.metadata.distribution(names.pop())
        if package.name in seen:
            continue
        seen.add(package.name)
        needs = map(Requirement, package.requires or [])
        names += [need.name for need in needs if not need.marker or need.marker.evaluate()]
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (target / top).exists():
                (target / top).symlink_to(package.locate_file(top))


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_the_package_and_programs_and_the_readme_runs(tmp_path, source):
    """`./dev oldest` also installs the wheel, and runs the README with it."""
    if source == "wheel":
        run(ROOT / "dev", "wheel", tmp_path)
        (target,) = tmp_path.glob("latentd-*-cp310-abi3-manylinux*.whl")
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    flags = [f"-Csetup-args={flag}" for flag in QUICK_BUILD]
    run(programs / "pip", "install", "--no-compile", *flags, target, cwd=tmp_path)
    assert run(programs / "latentd", "--version").stdout == f"latentd {latentd.__version__}\n"
    if source == "wheel":
        (daemon,) = (tmp_path / "env").glob("lib/*/site-packages/latentd/bin/latentd")
        bundled = re.findall(r"latentd\.libs/lib([a-z]+)", run("ldd", daemon).stdout)
        assert {"lmdb", "uv", "inih", "systemd"} <= set(bundled)

    lend_torch(tmp_path / "env")
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[2]
    for _ in range(2 if source == "wheel" else 1):
        assert (
            "torch.Size([4096, 768])"
            in run(programs / "python", "-c", example, cwd=tmp_path).stdout
        )
    assert (
        "all intact"
        in run(programs / "latentctl", "--store", "cache", "verify", "mine", cwd=tmp_path).stdout
    )
    stop_embedded(tmp_path / "cache")


def test_meson_installs_what_the_c_example_needs(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("meson", "setup", build, ROOT, f"--prefix={prefix}", "--libdir=lib", *QUICK_BUILD)
    run("meson", "compile", "-C", build)
    run("meson", "test", "-C", build, "client")
    run("meson", "install", "-C", build)

    for name in [
        "lib/systemd/system/latentd.socket",
        "lib/systemd/user/latentd.service",
        "share/man/man5/latentd.conf.5",
        "share/bash-completion/completions/latentctl",
    ]:
        assert "latentd" in (prefix / name).read_text()

    library = prefix / "lib/liblatentd.so"
    dynamic = run("readelf", "--dynamic", library).stdout
    assert "[liblatentd.so.1]" in dynamic
    assert not re.search("lmdb|libuv", dynamic)
    exported = set(
        re.findall(r" T (\w+)@@LATENTD_1", run("nm", "-D", "--defined-only", library).stdout)
    )
    assert exported == set(
        re.findall(
            r"(?m)^(?!typedef).*?\b(latentd_\w+)\(", (prefix / "include/latentd.h").read_text()
        )
    )

    flags = run(
        "pkg-config",
        "--cflags",
        "--libs",
        "latentd",
        env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"},
    )
    run(
        "cc",
        "-std=c11",
        "-pedantic",
        "-Wall",
        "-Werror",
        ROOT / "examples/rows.c",
        *flags.stdout.split(),
        "-o",
        tmp_path / "rows",
    )
    run("c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", prefix / "include/latentd.h")
    result = run(
        tmp_path / "rows", cwd=tmp_path, env={"LD_LIBRARY_PATH": f"{prefix}/lib", "PATH": ""}
    )
    assert result.stdout == f"4 batches, whose first columns sum to {sum(range(128))}\n"
    stop_embedded(tmp_path / "cache")


def test_the_demo_learns_and_encodes_only_once(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--store", tmp_path, "--tokens=2500"]
    first, second = run(*command, "--steps=30").stdout, run(*command, "--steps=1").stdout
    assert all("has 2,560 tokens, in version 1." in output for output in (first, second))
    before, after = map(float, re.search(r"Loss fell from (\S+) to (\S+)\.", first).groups())
    assert after < before / 2
    assert re.search(r"waited for data [\d.]+%.*STREAM OF", first, re.S)
    stop_embedded(tmp_path)


@pytest.mark.long
def test_the_gpu_bundle_runs_with_only_pytorch(tmp_path):
    run(ROOT / "dev", "bundle", tmp_path)
    (archive,) = tmp_path.glob("*.tar.gz")
    assert archive.stat().st_size < 60e6
    run("tar", "-xf", archive, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    lend_torch(tmp_path / "env")
    script = tmp_path / "latentd-gpu/run.py"
    result = run(python, script, check=False, cwd=tmp_path, env={"PATH": os.defpath})
    output = result.stdout
    assert (result.returncode == 0) == torch.cuda.is_available(), output + result.stderr
    assert "A batch from the bundled daemon is right" in output
    if not torch.cuda.is_available():
        assert result.stderr.endswith("Failed: finding a GPU, C tests\n")
        assert "skipped: CUDA cannot be used here" in output
        assert re.search(r"=+ \d+ skipped", output)
        assert "its measurements are skipped" in output
