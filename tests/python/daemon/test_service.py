"""The daemon's side of systemd's protocols, its log, and its bounds on what clients hold."""

import contextlib
import fcntl
import os
import re
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PROGRAMS, ROOT, ids, python, run, stop_embedded, wait_until, write_numbered
from test_daemon import HELLO, NUMBERS, exchange, frame, message, raw_client

import latentd

WATCHDOG_SECONDS = 0.4
MIB = 1 << 20

# While the file $TRAP exists, a thread whose name it holds stands still in these calls. With
# "slow" after the name, it wakes now and then, as a thread does whose reads keep coming back.
TRAP = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
static void wait_in_trap(void) {
    char name[16], text[64] = "";
    prctl(PR_GET_NAME, name);
    int fd = open(getenv("TRAP"), O_RDONLY);
    if (fd < 0) return;
    if (read(fd, text, 63) > 0 && !strncmp(text, name, strlen(name)) && text[strlen(name)] == ' ') {
        if (strstr(text, "slow")) while (access(getenv("TRAP"), F_OK) == 0) usleep(2000);
        else syscall(SYS_flock, fd, 1);
    }
    close(fd);
}
int madvise(void *at, size_t size, int how) {
    if (how == 23) wait_in_trap(); /* MADV_POPULATE_WRITE, of a fresh slot. */
    return syscall(SYS_madvise, at, size, how);
}
int fdatasync(int fd) { wait_in_trap(); return syscall(SYS_fdatasync, fd); }
int accept4(int fd, void *name, void *size, int flags) {
    wait_in_trap();
    return syscall(SYS_accept4, fd, name, size, flags);
}
ssize_t pread64(int fd, void *out, size_t size, off_t at) {
    wait_in_trap();
    return syscall(SYS_pread64, fd, out, size, at);
}
"""


class Manager:
    """Takes systemd's notifications, on a socket of its own."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.variables = {
            "NOTIFY_SOCKET": str(path),
            "WATCHDOG_USEC": str(int(WATCHDOG_SECONDS * 1e6)),
        }
        self.said = []
        self.thread = threading.Thread(target=self._listen)
        self.thread.start()

    def _listen(self):
        while text := self.socket.recv(4096):
            self.said += text.decode().splitlines()

    def close(self):
        self.socket.shutdown(socket.SHUT_RD)
        self.thread.join()
        self.socket.close()

    def pings(self):
        return self.said.count("WATCHDOG=1")

    def await_pings(self, count):
        wanted = self.pings() + count
        wait_until(lambda: self.pings() >= wanted)

    def is_unfed(self):
        before = self.pings()
        time.sleep(2 * WATCHDOG_SECONDS)
        return self.pings() == before


@pytest.fixture
def manager(tmp_path_factory):
    with contextlib.closing(Manager(tmp_path_factory.mktemp("sd") / "notify")) as manager:
        yield manager


@contextlib.contextmanager
def activated(listener, store, variables):
    """Starts the daemon as systemd does, with the socket as descriptor 3."""
    script = 'export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null'
    command = ["sh", "-c", script, "sh", PROGRAMS / "latentd", "--store", store]
    with subprocess.Popen(
        command, stdin=listener, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_an_activated_socket_serves_who_waited_and_outlives_the_daemon(manager, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    path, unused = folder / "socket", folder / "unused"
    variables = manager.variables | {"LATENTD_SOCKET": str(unused)}
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor() as pool:
        listener.bind(str(path))
        listener.listen()
        waiting = pool.submit(latentd.connect, socket=path)
        assert select.select([listener], [], [], 20)[0]
        with activated(listener, folder / "store", variables) as process:
            cache = waiting.result()
            assert (cache.status()["socket"], cache.status()["pid"]) == (str(path), process.pid)
            assert not unused.exists()
            dataset = write_numbered(cache)
            expected, batches = ids(dataset.rows(10)), iter(dataset.rows(10))
            first = ids([next(batches)])
            process.terminate()
            assert process.wait() == 0
        wait_until(lambda: "STOPPING=1" in manager.said)
        assert manager.said[0] == "READY=1"
        with activated(listener, folder / "store", variables), cache:
            assert first + ids(batches) == expected


def test_a_daemon_that_cannot_serve_is_never_ready(manager, tmp_path):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as wrong,
        activated(wrong, tmp_path, manager.variables) as process,
    ):
        assert "needs ListenStream=" in process.stderr.read()
        assert process.wait() == 1
    assert manager.said == []


def test_an_embedded_daemon_does_not_speak_for_its_clients_service(manager, tmp_path):
    run(PROGRAMS / "latentd", "--embedded", "--store", tmp_path, env=manager.variables)
    stop_embedded(tmp_path)
    assert manager.said == []


@pytest.fixture(scope="module")
def trap_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("trap") / "trap.so"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, input=TRAP)
    return path


@pytest.fixture
def start_watched(manager, start_daemon, trap_library, tmp_path):
    variables = manager.variables | {"LD_PRELOAD": trap_library, "TRAP": tmp_path / "trap"}
    prefix = ["env", *(f"{name}={value}" for name, value in variables.items())]
    return lambda *flags: start_daemon(*flags, prefix=prefix)


@contextlib.contextmanager
def trapped(folder, text):
    with (folder / "trap").open("w") as trap:
        fcntl.flock(trap, fcntl.LOCK_EX)
        print(text, "", file=trap, flush=True)
        try:
            yield
        finally:
            (folder / "trap").unlink()


def take_batch(daemon):
    with daemon.connect() as cache:
        return len(next(iter(cache.dataset("numbers").rows(10, framework="numpy")))["id"])


def wait_before_a_batch(daemon):
    """Until a batch is asked for, fill threads only give the ring its pages."""
    with daemon.connect() as cache, cache.dataset("numbers").rows(10, framework="numpy") as loader:
        wait_until(lambda: "has stood still" in daemon.log.read_text())
        return len(next(iter(loader))["id"])


def write_more(daemon):
    with daemon.connect() as cache:
        return len(write_numbered(cache, "more", range(10)))


@pytest.mark.parametrize(
    ("thread", "flags", "work", "what"),
    [
        ("latentd", [], take_batch, None),
        ("latentd-job", [], write_more, "answers a request"),
        ("latentd-fill", [], take_batch, "fills batches"),
        ("latentd-fill", [], wait_before_a_batch, "fills batches"),
        ("latentd-read", ["--page-cache=0"], take_batch, "reads ahead"),
    ],
)
def test_a_stuck_thread_starves_the_watchdog_until_it_moves(
    manager, start_watched, tmp_path, thread, flags, work, what
):
    daemon = start_watched(*flags)
    with daemon.connect() as cache:
        write_numbered(cache, width=2048)
    manager.await_pings(2)
    with ThreadPoolExecutor() as pool:
        with trapped(tmp_path, thread):
            result = pool.submit(work, daemon)
            if what:
                wait_until(lambda: f"STATUS=A thread that {what} is stuck" in manager.said)
                assert f"a thread that {what} has stood still" in daemon.log.read_text()
            wait_until(manager.is_unfed)
        assert result.result() == 10
    manager.await_pings(2)


@pytest.mark.parametrize(("thread", "command"), [("job", "verify"), ("rewrite", "compact")])
def test_long_work_and_those_who_wait_keep_the_watchdog_fed(
    manager, start_watched, tmp_path, thread, command
):
    daemon = start_watched()
    with daemon.connect() as cache, ThreadPoolExecutor() as pool:
        idle = iter(write_numbered(cache, width=2048).rows(10, framework="numpy"))
        next(idle)
        arguments = [PROGRAMS / "latentctl", "--socket", daemon.socket, command, "numbers"]
        with trapped(tmp_path, f"latentd-{thread} slow"):
            result = pool.submit(run, *arguments)
            if command == "compact":
                # The job that ends this one's session waits for its thread, without any CPU time.
                with subprocess.Popen([*arguments[:3], "shuffle", "numbers", "other"]) as other:
                    manager.await_pings(4)
                    other.kill()
            manager.await_pings(12)
            assert not result.done()
        result.result()


def test_half_sent_frames_take_bounded_memory_and_others_are_served(daemon, cache):
    half = struct.pack("<I", 64 * MIB) + bytes(60 * MIB)
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            with contextlib.suppress(ConnectionError):
                stack.enter_context(raw_client(daemon)).sendall(half)
        assert 200 * MIB < cache.status()["memory"]["private_bytes"] < 300 * MIB
        assert f"dropped pid {os.getpid()} of uid {os.getuid()}, with" in daemon.log.read_text()
        # These take more than the room that is left, so the dawdlers have to go.
        with cache.writer("metas") as writer:
            writer.add_batch({"x": np.zeros((24, 1))}, meta=[{"text": "x" * 1_000_000}] * 24)
    assert len(cache.dataset("metas")) == 24


def test_unread_replies_take_bounded_memory(daemon, cache):
    with cache.writer("numbers") as writer:
        writer.add({"x": np.zeros(1)}, 0, meta={"text": "x" * 1_000_000})
    read = message(6, NUMBERS + b"\x10\x01" + message(3, b"\x80" + bytes(7)))
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            client = stack.enter_context(raw_client(daemon))
            exchange(client, HELLO)
            client.sendall(frame(read))
            assert struct.unpack("<I", client.recv(4))[0] > 1_000_000
        # So many of these replies fit in 256 MiB, beside the connection that asks.
        wait_until(lambda: cache.status()["clients"][0]["connections"] == 268 + 1)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become other users")
def test_each_user_has_a_quota_of_connections(start_daemon):
    daemon = start_daemon("--user-connections=3")
    daemon.socket.chmod(0o666)
    daemon.socket.parent.chmod(0o755)
    code = """
import os, sys, time, latentd
folder = os.open(sys.argv[1], os.O_PATH)
def connect(uid):
    os.seteuid(uid)
    try:
        return latentd.connect(socket=f"/proc/self/fd/{folder}/socket")
    except latentd.BusyError as error:
        print(error)
    finally:
        os.seteuid(0)
held = [connect(uid) for uid in [0] * 5 + [60001] * 4 + [60002] * 3]
print([bool(cache) for cache in held].index(False), sum(map(bool, held)))
held[5].close()
while not connect(60001):
    time.sleep(0.01)
"""
    lines = python(code, daemon.socket.parent, timeout=60).stdout.splitlines()
    assert "uid 60001 has 3 connections to latentd, the quota of each user" in lines[0]
    assert lines[1] == "8 11"
    assert re.search(r"refused pid \d+ of uid 60001", daemon.log.read_text())


def test_the_journal_gets_priorities_and_a_flood_is_counted(tmp_path):
    log, store = tmp_path / "log", tmp_path / "store"
    with log.open("w") as file:
        journal = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
        # So few descriptors allow two connections.
        command = ["prlimit", "--nofile=34", PROGRAMS / "latentd", "--store", store, "--threads=1"]
        with subprocess.Popen(command, stderr=file, env=journal | {"PATH": os.defpath}) as process:
            try:
                wait_until(lambda: "serves" in log.read_text())
                with (
                    latentd.connect(socket=store / "latentd.sock"),
                    latentd.connect(socket=store / "latentd.sock"),
                ):
                    for _ in range(80):
                        with pytest.raises(latentd.BusyError, match="2 connections, its limit"):
                            latentd.connect(socket=store / "latentd.sock")
            finally:
                process.terminate()
        run_again = [PROGRAMS / "latentd", "--store", store, "--threads=0"]
        subprocess.run(run_again, stderr=file, env=journal, check=False)
    started, *refusals, stopping, counted, fatal = log.read_text().splitlines()
    refusal = f"refused pid {os.getpid()} of uid {os.getuid()}: latentd has 2 connections"
    assert started.startswith("<6>latentd")
    assert [line.startswith("<4>" + refusal) for line in refusals] == [True] * 50
    assert stopping == "<6>stopping: SIGTERM"
    assert counted.startswith("<4>suppressed 30 lines of one kind; the last was: " + refusal)
    assert fatal.startswith("<2>--threads takes")
    assert run(*run_again, env=journal, check=False).stderr.startswith("latentd: --threads")


def test_a_short_soak_leaves_nothing_behind():
    flags = ["--seconds=3", "--stay=1", "--clients=64", "--status-ms=inf"]
    output = run(sys.executable, ROOT / "tests/system/soak.py", *flags).stdout
    assert output.endswith("Passed.\n")
