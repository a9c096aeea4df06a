import contextlib
import os
import random
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import PROGRAMS, cpu_seconds, ids, numbered_sample, run, wait_until, write_numbered

import latentd

HELLO = bytes.fromhex("0a0408011001")


def latentd_fails(*flags):
    result = run(PROGRAMS / "latentd", *flags, check=False, timeout=20)
    assert result.returncode != 0
    return result


def test_one_daemon_for_each_store_and_socket(daemon, tmp_path):
    assert "already serves the store" in latentd_fails("--store", daemon.store).stderr
    assert (
        "another program listens"
        in latentd_fails("--store", tmp_path / "b", "--socket", daemon.socket).stderr
    )
    (tmp_path / "file").write_text("precious")
    assert (
        "is not a socket"
        in latentd_fails("--store", tmp_path / "b", "--socket", tmp_path / "file").stderr
    )
    assert (tmp_path / "file").read_text() == "precious"
    assert daemon.report("status")["pid"] == daemon.pid


def test_stale_sockets_do_not_block_a_start(daemon, numbers):
    daemon.kill()
    assert daemon.socket.is_socket()
    daemon.start()
    assert numbers.keys() == list(range(100))


def test_sigterm_flushes_and_cleans_up(daemon, cache, numbers):
    writer = cache.writer("numbers")
    writer.add(numbered_sample(100), 100)
    next(iter(numbers.rows(10)))
    assert daemon.stop() == 0
    assert not daemon.socket.exists()
    daemon.start()
    assert daemon.report("show", "numbers")["uncommitted"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "lots"], "such as 8G, not 'lots'"),
        (["--threads", "0"], "1 to 1024"),
        (["--nope"], "'--nope'"),
        (["--store"], "needs a value"),
    ],
)
def test_bad_flags_are_explained(flags, message):
    result = latentd_fails(*flags)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_store_of_a_newer_format_is_left_alone(tmp_path):
    (tmp_path / "latentd.format").write_text("latentd store format 9\n")
    with pytest.raises(OSError, match="has format 9, and this latentd reads 1; upgrade"):
        latentd.connect(store=tmp_path)
    assert not (tmp_path / "datasets").exists()


def test_a_store_on_a_network_file_system_is_refused(tmp_path):
    """A shim makes statfs() say NFS, since a test cannot count on mounting one."""
    source = """
#include <sys/vfs.h>
int fstatfs(int fd, struct statfs *disk) { disk->f_type = 0x6969; return 0; }
int fstatfs64(int fd, void *disk) { return fstatfs(fd, disk); }
"""
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "nfs.so", input=source)
    result = run(
        PROGRAMS / "latentd",
        "--store",
        tmp_path / "s",
        check=False,
        timeout=20,
        env={"LD_PRELOAD": str(tmp_path / "nfs.so")},
    )
    assert result.returncode == 1
    assert "network file system (NFS)" in result.stderr
    assert "use a local disk" in result.stderr
    assert f"the location '{tmp_path}/s/NAME'" in result.stderr


def test_no_daemon_is_a_quick_clear_error(tmp_path, monkeypatch, daemon):
    with pytest.raises(ConnectionError, match=r"no daemon listens on .*nothing.*start latentd"):
        latentd.connect(socket=tmp_path / "nothing")
    monkeypatch.setenv("LATENTD_SOCKET", str(daemon.socket))
    assert latentd.connect().status()["pid"] == daemon.pid


def test_waiting_uses_no_cpu(daemon, numbers):
    batches = iter(numbers.rows(10))
    next(batches)
    time.sleep(0.3)
    before = cpu_seconds(daemon.pid)
    time.sleep(1)
    assert cpu_seconds(daemon.pid) - before < 0.005

    os.kill(daemon.pid, signal.SIGSTOP)
    threading.Timer(1, os.kill, [daemon.pid, signal.SIGCONT]).start()
    started, before = time.monotonic(), time.thread_time()
    assert len(ids(batches)) == 99
    assert time.monotonic() - started > 0.9
    assert time.thread_time() - before < 0.1


@contextlib.contextmanager
def ctrl_c_while_stopped(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    os.kill(daemon.pid, signal.SIGCONT)


def test_ctrl_c_interrupts_any_wait_and_loses_nothing(daemon, cache, numbers):
    expected, seen = ids(numbers.rows(10)), []
    batches = iter(numbers.rows(10))
    with ctrl_c_while_stopped(daemon):
        seen.extend(batch["id"].tolist() for batch in batches)
    assert seen + ids(batches) == expected
    with ctrl_c_while_stopped(daemon):
        cache.status()
    with cache.writer("d") as writer:
        writer.add(numbered_sample(0), 0)
        with ctrl_c_while_stopped(daemon):
            writer.add(numbered_sample(1), 1)
        writer.add(numbered_sample(1), 1)
    assert cache.dataset("d").keys() == [0, 1]


def test_a_killed_trainer_gives_its_memory_back_even_if_its_child_lives(daemon, cache, numbers):
    code = """
import os, sys, latentd
loader = latentd.connect(sys.argv[1]).dataset("numbers").rows(10, framework="numpy")
batch = next(iter(loader))
if os.fork():
    print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code, daemon.socket], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:
        trainer.stdout.readline()
        assert cache.status()["memory"]["used_bytes"] > 0
        trainer.kill()
        wait_until(lambda: cache.status()["memory"]["used_bytes"] == 0)


def raw_client(daemon):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(daemon.socket.parent)
        client.connect(daemon.socket.name)
    return client


def frame(body):
    return struct.pack("<I", len(body)) + body


def exchange(client, body):
    client.sendall(frame(body))
    (size,) = struct.unpack("<I", client.recv(4, socket.MSG_WAITALL))
    reply = b""
    while len(reply) < size:
        reply += client.recv(size - len(reply))
    return reply


def message(number, body):
    return bytes([number << 3 | 2, len(body)]) + body


NUMBERS = message(1, message(1, b"numbers"))
OPEN_STREAM = message(
    11, NUMBERS + bytes.fromhex("38015001") + message(12, bytes.fromhex("080a1064"))
)
OPEN_WRITER = message(7, message(1, b"scratch") + message(3, b"w" * 16))
ENTRY = message(
    6, message(1, b"k") + message(2, b"h" * 16) + message(4, b"\x04") + message(5, b"\x01\x04")
)
PUT = message(
    8,
    bytes.fromhex("08011802")
    + message(5, message(1, b"x") + bytes.fromhex("10021801"))
    + ENTRY
    + message(7, b"\x10\x02"),
)
SCRIPTS = [
    [OPEN_STREAM, message(12, b"\x10\x05")],
    [OPEN_WRITER, PUT, message(9, b"\x10\x02"), message(10, b"\x08\x01")],
    [
        message(6, NUMBERS + b"\x10\x01" + message(3, b"\x80" + bytes(7)) + b"\x20\x01"),
        message(5, NUMBERS + b"\x10\x05"),
    ],
]


def test_the_protocol_version_is_negotiated(daemon):
    with raw_client(daemon) as client:
        assert b"first request must be Hello" in exchange(client, OPEN_STREAM)
        assert b"speaks protocol 7 to 9, and this latentd speaks 1" in exchange(
            client, bytes.fromhex("0a0408071009")
        )
        assert exchange(client, bytes.fromhex("0a0408011009")) == bytes.fromhex("1a06080110012001")


def test_mangled_requests_are_answered_and_harm_nobody(daemon, cache, numbers):
    rng = random.Random(0)
    for script in SCRIPTS:
        with raw_client(daemon) as client:
            refusals = [
                reply for body in [HELLO, *script] if (reply := exchange(client, body))[0] == 8
            ]
        assert all(b"changed on its way" in reply for reply in refusals)
    for _ in range(1500):
        with raw_client(daemon) as client:
            exchange(client, HELLO)
            for body in map(bytearray, rng.choice(SCRIPTS) + rng.choice(SCRIPTS)):
                for _ in range(rng.choice([0, 0, 1, 2])):
                    body[rng.randrange(len(body))] = rng.choice(
                        [0, 1, 2, 127, 255, rng.randrange(256)]
                    )
                exchange(client, bytes(body))
    assert len(ids(numbers.rows(10))) == 100
    wait_until(lambda: cache.status()["memory"]["used_bytes"] == 0)


def test_rude_clients_stall_nobody_and_cannot_resize_a_ring(daemon, numbers):
    with (
        raw_client(daemon) as half,
        raw_client(daemon) as huge,
        raw_client(daemon) as deaf,
        raw_client(daemon) as scribbler,
    ):
        half.sendall(frame(HELLO)[:6])
        huge.sendall(b"\xff\xff\xff\xff")
        assert huge.recv(1) == b""
        deaf.sendall(frame(HELLO) + frame(message(5, NUMBERS)) * 2000)
        exchange(scribbler, HELLO)
        scribbler.sendall(frame(OPEN_STREAM))
        _, (ring, bell), _, _ = socket.recv_fds(scribbler, 4096, 2)
        exchange(scribbler, message(12, b""))
        with pytest.raises(PermissionError):
            os.ftruncate(ring, 0)
        for pattern in (b"\xff", b"\0", b"\x5a"):
            os.pwrite(ring, pattern * 65536, 0)
            os.write(bell, b"!" * 1000)
            assert len(ids(numbers.rows(10))) == 100
            assert daemon.ctl("status").returncode == 0
        os.close(ring)
        os.close(bell)


def test_payload_is_synced_before_the_index_and_both_before_the_reply(start_daemon, tmp_path):
    trace = tmp_path / "trace"
    daemon = start_daemon(
        prefix=["strace", "-fy", "-o", trace, "-e", "trace=fsync,fdatasync,sendmsg"]
    )
    with daemon.connect() as cache:
        write_numbered(cache, keys=[0])
    daemon.stop()
    calls = re.findall(r"sendmsg|segment-|index\.mdb", Path(trace).read_text())
    at = calls.index("segment-")
    assert calls[at - 1 : at + 3] == ["sendmsg", "segment-", "index.mdb", "sendmsg"]
