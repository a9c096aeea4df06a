"""Long work delays only those who need its result. A shim holds it still in one of its reads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import run, wait_until

TRAP = """
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
static void pass(int fd) {
    char link[32], path[4096] = "", wanted[32] = "";
    sprintf(link, "/proc/self/fd/%d", fd);
    if (readlink(getenv("TRAP"), wanted, 31) > 0 && readlink(link, path, 4095) > 0 &&
        strstr(strrchr(path, '/'), wanted) && rename(getenv("TRAP"), getenv("CAUGHT")) == 0)
        while (readlink(getenv("CAUGHT"), wanted, 31) > 0)
            usleep(2000);
}
ssize_t pread64(int fd, void *out, size_t size, off_t offset) {
    pass(fd);
    return syscall(SYS_pread64, fd, out, size, offset);
}
int ftruncate64(int fd, off_t size) {
    pass(fd);
    return syscall(SYS_ftruncate, fd, size);
}
"""
TOKENS = np.arange(1 << 20, dtype=np.int32).reshape(64, -1) % 1000
ROWS = {"framework": "numpy"}
FILTERING = """
import sys, latentd
latentd.connect(sys.argv[1]).dataset("d").rows(8, ignore={"t": [0]}, framework="numpy")
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "trap.so"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, input=TRAP)
    return path


class Scene:
    def __init__(self, daemon, cache, pool, folder):
        self.daemon, self.cache, self.pool = daemon, cache, pool
        self.trap, self.caught = folder / "trap", folder / "caught"
        self.children = []

    def hold(self, start, file="segment"):
        self.trap.symlink_to(file)
        started = start()
        wait_until(self.caught.is_symlink)
        return started

    def release(self):
        self.caught.unlink(missing_ok=True)

    def filter_in_a_process(self):
        command = [sys.executable, "-c", FILTERING, self.daemon.socket]
        self.children.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return self.children[-1]

    def filter(self, value=0):
        return self.cache.dataset("d").rows(8, ignore={"t": [value]}, **ROWS).plan()["eligible"]

    def wait_for_clients(self, *counts):
        wait_until(lambda: tuple(t["clients"] for t in self.cache.status()["tasks"]) == counts)

    def tables(self):
        return set((self.daemon.store / "datasets" / "d").glob("table-*"))

    def bytes_read(self):
        return int(Path(f"/proc/{self.daemon.pid}/io").read_text().split()[1])


@pytest.fixture
def scene(start_daemon, shim, tmp_path):
    variables = [f"LD_PRELOAD={shim}", f"TRAP={tmp_path}/trap", f"CAUGHT={tmp_path}/caught"]
    daemon = start_daemon(prefix=("env", *variables))
    with ThreadPoolExecutor(4) as pool, daemon.connect() as cache:
        with cache.writer("d") as writer:
            writer.add_batch({"t": TOKENS})
        cache.dataset("d").rows(8, **ROWS).close()
        scene = Scene(daemon, cache, pool, tmp_path)
        yield scene
        scene.release()
        for child in scene.children:
            child.kill()
            child.communicate()


def replace_all(cache):
    with cache.writer("d") as writer:
        writer.add_batch({"t": TOKENS}, keys=range(64), replace=True)


WORK = {
    "filtering the rows": lambda c: c.dataset("d").rows(8, ignore={"t": [0]}, **ROWS),
    "gathering statistics": lambda c: c.dataset("d").stats("t"),
    "verifying the replaced samples": replace_all,
    "listing the samples": lambda c: c.dataset("d").select([1, 2]).rows(8, **ROWS),
}


@pytest.mark.parametrize("what", WORK)
def test_others_go_on_beside_long_work(scene, what):
    cache = scene.cache
    file = "(deleted)" if what == "listing the samples" else "segment"
    held = scene.hold(lambda: scene.pool.submit(WORK[what], cache), file)

    def use_the_same_dataset():
        with cache.writer("d") as writer:
            writer.add({"t": np.full(8, 5, np.int32)}, key=100)
        dataset = cache.dataset("d")
        dataset.stats("t")
        assert len(next(iter(dataset.samples(1, **ROWS)))["t"]) == 1
        return scene.filter(1)

    assert scene.pool.submit(use_the_same_dataset).result(20) == (TOKENS != 1).sum() + 8
    [task] = [task for task in cache.status()["tasks"] if task["dataset"] == "d"]
    assert (task["what"], task["clients"]) == (what, 1)
    assert what in scene.daemon.ctl("status").stdout
    assert not held.done()
    scene.release()
    held.result(20)


def test_a_table_is_built_once_and_outlives_the_client_that_began_it(scene):
    before = scene.bytes_read()
    first = scene.hold(scene.filter_in_a_process)
    second = scene.pool.submit(scene.filter)
    scene.wait_for_clients(2)
    first.kill()
    scene.wait_for_clients(1)
    assert scene.cache.status()["tasks"][0]["total"] == 64
    tables = scene.tables()
    scene.release()
    assert second.result(20) == (TOKENS != 0).sum()
    assert len(scene.tables() - tables) == 1
    once = scene.bytes_read() - before
    scene.filter(1)
    assert once < 1.2 * (scene.bytes_read() - before - once)


def test_a_waiting_user_sees_progress_and_work_stops_with_the_last_client(scene):
    tables = scene.tables()
    first = scene.hold(scene.filter_in_a_process)
    second = scene.filter_in_a_process()
    line = scene.pool.submit(second.stderr.readline).result(20)
    assert line == "latentd is filtering the rows of 'd': 0%\n"
    second.kill()
    scene.wait_for_clients(1)
    first.kill()
    scene.wait_for_clients(0)
    scene.release()
    scene.wait_for_clients()
    assert scene.tables() == tables
    assert scene.filter() == (TOKENS != 0).sum()


def test_the_check_of_an_index_holds_up_no_listing(scene):
    scene.daemon.restart()
    dataset = scene.cache.dataset("d")
    held = scene.hold(lambda: scene.pool.submit(dataset.__getitem__, 3), "index.mdb")
    status = scene.pool.submit(scene.cache.status).result(20)
    assert [task["what"] for task in status["tasks"]] == ["checking the index"]
    assert [entry["samples"] for entry in status["datasets"]] == [64]
    scene.release()
    assert np.array_equal(held.result(20)["t"], TOKENS[3])
