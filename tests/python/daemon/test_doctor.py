"""`latentctl doctor`, on this machine and with one thing at a time made worse."""

import json
import os

import pytest
from support import PROGRAMS, ROOT, preloading, run

FILE_SYSTEM = """
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <string.h>
long syscall(long, ...);
int statfs64(const char *path, struct statfs *disk) {{
    int result = syscall(SYS_statfs, path, disk);
    if (!strstr(path, "local")) {{ {} }}
    return result;
}}
"""
NO_DIRECT_READS = "#include <errno.h>\nint fcntl64(void) { errno = EINVAL; return -1; }"
NO_IO_URING = "#include <errno.h>\nlong syscall(void) { errno = EPERM; return -1; }"
NO_HUGE_PAGES = """
#include <stdio.h>
#include <string.h>
FILE *fopen64(const char *path, const char *mode) {
    if (strstr(path, "hugepage"))
        return fmemopen("always madvise [never]", 22, "r");
    return fopen(path, mode);
}
"""


def doctor(store, *prefix):
    command = [*prefix, PROGRAMS / "latentctl", "doctor", "--json", "--store", store]
    result = run(*command, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    assert report["ok"] == all(check["status"] != "error" for check in report["checks"])
    assert all((check["fix"] is None) == (check["status"] == "ok") for check in report["checks"])
    return {check["name"]: check for check in report["checks"]}


def test_it_agrees_with_the_daemon_and_leaves_nothing(cache, tmp_path):
    (tmp_path / "empty").mkdir()
    checks = doctor(tmp_path / "empty/not/made")
    assert not os.listdir(tmp_path / "empty")
    assert checks["file_system"]["status"] != "error"
    assert (checks["io_uring"]["status"] == "ok") == cache.status()["disk"]["io_uring"]
    budget = cache.status()["memory"]["budget_bytes"]
    assert (checks["memory"]["status"] == "ok") == (budget >= 5 << 30)


@pytest.mark.parametrize(
    ("shim", "name", "finding", "fix"),
    [
        (FILE_SYSTEM.format("disk->f_type = 0x01021994;"), "file_system", "tmpfs", "local disk"),
        (FILE_SYSTEM.format("disk->f_type = 0x794c7630;"), "file_system", "container", "mount"),
        (FILE_SYSTEM.format("disk->f_type = 0x65735546;"), "file_system", "FUSE", "local disk"),
        (FILE_SYSTEM.format("disk->f_type = disk->f_bavail = 0;"), "file_system", "only", "free"),
        (NO_DIRECT_READS, "direct_reads", "Invalid argument", "ext4"),
        (NO_IO_URING, "io_uring", "not permitted", "io_uring_disabled"),
        (NO_HUGE_PAGES, "huge_pages", "are off", "madvise"),
        (["env", "SLURM_MEM_PER_NODE=2048"], "memory", "2.0 GiB", "smaller window"),
        (["prlimit", "--memlock=65536"], "locked_memory", "64.0 KiB", "ulimit -l"),
        (["prlimit", "--nofile=256"], "open_files", "only 256", "nofile"),
        (["env", "CUDA_VISIBLE_DEVICES="], "gpu_driver", "", "driver"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_warning_has_its_cause_and_its_fix(tmp_path, shim, name, finding, fix):
    check = doctor(tmp_path, *(preloading(tmp_path, shim) if isinstance(shim, str) else shim))[name]
    assert check["status"] == "warning"
    assert finding in check["finding"]
    assert fix in check["fix"]


def test_lustre_is_an_error_that_names_local_scratch_and_the_location(tmp_path):
    (tmp_path / "local").mkdir()
    lustre = preloading(tmp_path, FILE_SYSTEM.format("disk->f_type = 0x0bd00bd0;"))
    scratch = [f"SLURM_TMPDIR={tmp_path}", f"TMPDIR={tmp_path}/local"]
    check = doctor(tmp_path / "lab", *lustre, *scratch)["file_system"]
    assert (check["status"], "(Lustre)" in check["finding"]) == ("error", True)
    assert f"such as '{tmp_path}/local/latentd'" in check["fix"]
    assert f"the location '{tmp_path}/lab/NAME'" in check["fix"]


def test_it_counts_the_drivers_gpus(tmp_path):
    double = ROOT / "build/c/tests/gpu/double"
    if not (double / "libcuda.so.1").exists():
        pytest.skip("the CUDA Toolkit's headers are missing")
    assert "2 GPUs" in doctor(tmp_path, "env", f"LD_LIBRARY_PATH={double}")["gpu_driver"]["finding"]


def test_odd_stores_are_errors_and_their_names_stay_text(tmp_path):
    (file := tmp_path / "a\x1b[2J\udcff").touch()
    for store in (file, file / "below"):
        assert doctor(store)["file_system"]["status"] == "error"
        text = run(PROGRAMS / "latentctl", "doctor", "--store", store, check=False).stdout
        assert "a\\x1b[2J\\xff" in text
        assert text.startswith("error")
        assert "fix: name" in text
    assert "1 to 4095" in run(PROGRAMS / "latentctl", "doctor", "--store=", check=False).stderr
