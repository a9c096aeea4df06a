"""Runs latentd's GPU tests and benchmark. Start it with a Python that has PyTorch; it needs no
network and installs nothing. Arguments go to the benchmark. Without a GPU it fails."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
GPU_TEST = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"PyTorch {torch.__version__} finds no GPU; check `nvidia-smi`.")
print(torch.cuda.get_device_name())
"""
SMOKE_TEST = """
import pathlib, tempfile, support
with tempfile.TemporaryDirectory() as folder:
    daemon = support.Daemon(pathlib.Path(folder))
    try:
        (batch,) = support.write_numbered(daemon.connect()).rows(1000)
    finally:
        daemon.stop()
assert sorted(batch["id"].tolist()) == list(range(1000))
print("A batch from the bundled daemon is right.")
"""


def python_path():
    """The machine's own NumPy comes first, because its PyTorch was built for that."""
    spare = HERE / "spare" / f"{sys.version_info.major}.{sys.version_info.minor}"
    lacking = [name for name in ("numpy", "ml_dtypes") if importlib.util.find_spec(name) is None]
    if sys.version_info < (3, 11) or (lacking and not spare.is_dir()):
        sys.exit("This bundle needs Python 3.11 to 3.14, or a later one with NumPy and ml_dtypes.")
    return [HERE / "site", HERE / "tests/support", *(spare / name for name in lacking)]


def library_path():
    """With the NCCL that came with PyTorch."""
    nccl = [Path(folder) / "nvidia/nccl/lib" for folder in sys.path]
    return [HERE / "lib", *filter(Path.is_dir, nccl)]


def prepended(name, folders):
    return {name: os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])}


def main():
    if importlib.util.find_spec("torch") is None:
        sys.exit(f"{sys.executable} has no PyTorch; start this with a Python that does.")
    for_python = prepended("PYTHONPATH", python_path()) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for_c = prepended("LD_LIBRARY_PATH", library_path())
    for_c["LATENTD_PROGRAM"] = str(HERE / "site/latentd/bin/latentd")
    pytest = [
        "-m",
        "pytest",
        "-rs",
        "-p",
        "pytest_timeout",
        "--timeout=300",
        f"--rootdir={HERE}",
        f"--confcutdir={HERE}",
        "-c",
        os.devnull,
    ]
    parts = {
        "the host": ([sys.executable, "-c", SMOKE_TEST], for_python),
        "finding a GPU": ([sys.executable, "-c", GPU_TEST], for_python),
        "C tests": ([HERE / "build/bench/tests/test_cuda"], for_c),
        "Python tests": ([sys.executable, *pytest, "tests/python/ranks/test_gpu.py"], for_python),
        "benchmark": (
            [sys.executable, "tests/bench/run.py", "--only=gpu", *sys.argv[1:]],
            for_python,
        ),
    }
    failed = []
    for name, (command, settings) in parts.items():
        print(f"\n== {name}", flush=True)
        # The C tests exit with 77 if they find no driver, and that is a failure too.
        if subprocess.run(command, cwd=HERE, env=os.environ | settings).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
