"""`latentctl metrics`, the log, and `status` while the disk is stuck."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import numbered_sample, run, wait_until, write_numbered

import latentd

HOSTILE = 'a"} 1 # \\n {b="é%s\\'


def parse(text):
    """As the format's description has it: {(name, labels): value}."""
    samples = {}
    for line in text.splitlines():
        if not line.startswith("#"):
            name, labels, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups()
            pairs = re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels or "")
            key = name, tuple((label, json.loads(f'"{text}"')) for label, text in pairs)
            assert key not in samples
            samples[key] = float(value)
    return samples


def test_promtool_accepts_the_metrics_of_an_idle_and_of_a_busy_daemon(daemon, cache):
    idle = daemon.ctl("metrics").stdout
    write_numbered(cache, "broken")
    daemon.kill()
    os.truncate(daemon.store / "datasets/broken/index.mdb", 8192)
    daemon.start()
    dataset = write_numbered(cache, HOSTILE)
    cache.set_quota(HOSTILE, 2**40)
    loaders = [iter(dataset.rows(10)) for _ in range(2)]
    for _ in range(7):
        next(loaders[0])
    next(loaders[1])
    with pytest.raises(KeyError):
        cache.dataset("absent")
    with cache.writer(HOSTILE) as writer:
        writer.add(numbered_sample(100), 100)
        writer.flush()
        busy, families = daemon.ctl("metrics").stdout, daemon.report("metrics")
    for text in (idle, busy):
        result = run("promtool", "check", "metrics", input=text)
        assert result.stdout + result.stderr == ""

    samples, named = parse(busy), (("dataset", HOSTILE),)
    expected = {
        ("latentd_build_info", (("version", latentd.__version__),)): 1,
        ("latentd_streams", ()): 2,
        ("latentd_written_bytes_total", ()): 101 * 400,
        ("latentd_failures_total", (("cause", "not_found"),)): 1,
        ("latentd_dataset_broken", (("dataset", "broken"),)): 1,
        ("latentd_dataset_broken", named): 0,
        ("latentd_dataset_rows", named): 1000,
        ("latentd_dataset_quota_bytes", named): 2**40,
        ("latentd_dataset_uncommitted_changes", named): 1,
        ("latentd_dataset_writers", named): 1,
    }
    assert {key: samples[key] for key in expected} == expected
    taken = [value for (name, _), value in samples.items() if name.endswith("batches_total")]
    assert sorted(taken) == [1, 7]
    in_json = {
        (name, tuple(sample["labels"].items()))
        for name, family in families.items()
        for sample in family["samples"]
    }
    assert in_json == set(samples)


def test_the_log_says_who_did_what_to_which_dataset(daemon, cache):
    write_numbered(cache, HOSTILE)
    cache.share(HOSTILE, read="@7")
    cache.set_quota(HOSTILE, 1024)
    with pytest.raises(latentd.QuotaError):
        write_numbered(cache, HOSTILE, [100])
    cache.remove(HOSTILE)
    who = f"pid {os.getpid()} of uid {os.getuid()} "
    lines = [line.partition(who)[2] for line in daemon.log.read_text().splitlines() if who in line]
    assert [re.sub(r"'a.*?%s\\*'", "D", line).partition(":")[0] for line in lines] == [
        "created D",
        "committed version 1 of D",
        "set access to D (read for gid 7), which ended 0 connections",
        "set the disk quota of D to 1.0 KiB",
        "was refused room for D",
        "removed D",
    ]


STUCK_SYNC = """
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <fcntl.h>
static int stall(long call, int fd) {
    if (access(getenv("STALL"), F_OK) == 0)
        close(creat(getenv("STALLED"), 0600));
    while (access(getenv("STALL"), F_OK) == 0)
        usleep(1000);
    return syscall(call, fd);
}
int fsync(int fd) { return stall(SYS_fsync, fd); }
int fdatasync(int fd) { return stall(SYS_fdatasync, fd); }
"""


def test_status_and_reads_wait_for_no_sync(start_daemon, tmp_path):
    library, stall, stalled = (tmp_path / name for name in ("stuck.so", "stall", "stalled"))
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=STUCK_SYNC)
    daemon = start_daemon(
        prefix=("env", f"LD_PRELOAD={library}", f"STALL={stall}", f"STALLED={stalled}")
    )
    with daemon.connect() as cache, ThreadPoolExecutor(2) as pool:
        numbers = write_numbered(cache)
        for change in [
            lambda: cache.mock("new"),
            lambda: cache.share("numbers", read="everyone"),
            lambda: write_numbered(cache, keys=[100]),
            lambda: cache.remove("new"),
        ]:
            stall.touch()
            try:
                changing = pool.submit(change)
                wait_until(stalled.exists)
                looking = pool.submit(lambda: (cache.status(), numbers.read(7, "numpy")))
                status, sample = looking.result(30)
                assert ([entry["name"] for entry in status["datasets"]][-1], sample["id"][0]) == (
                    "numbers",
                    70,
                )
                assert not changing.done()
            finally:
                stall.unlink()
            changing.result()
            stalled.unlink()
