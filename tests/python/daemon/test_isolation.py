"""While one client misbehaves, another that reads the same data gets exactly its batches."""

import contextlib
import os
import random
import socket

import pytest
from support import numbered_sample, wait_until, write_numbered
from test_daemon import HELLO, NUMBERS, OPEN_STREAM, OPEN_WRITER, PUT, exchange, frame, message
from test_daemon import raw_client as connect


@contextlib.contextmanager
def descriptors(client, request):
    exchange(client, HELLO)
    client.sendall(frame(request))
    fds = socket.recv_fds(client, 1 << 16, 2)[1]
    yield fds
    for fd in fds:
        os.close(fd)


def scribbles_on_its_ring(client, rng):
    with descriptors(client, OPEN_STREAM) as (ring, bell):
        exchange(client, message(12, b""))
        while True:
            # Zeros free every slot, so the daemon is filling while the rest is overwritten.
            os.pwrite(ring, rng.choice([bytes, rng.randbytes])(os.fstat(ring).st_size), 0)
            os.write(bell, b"!")
            yield


def never_hears_its_bell(client, rng):
    with descriptors(client, OPEN_STREAM) as (ring, bell):
        exchange(client, message(12, b""))
        while True:
            for _ in range(50):
                os.pwrite(ring, b"\1" + bytes(4095), 0)  # "I am asleep, and all slots are free."
                with contextlib.suppress(BlockingIOError):
                    os.write(bell, b"!")
            yield


def sends_half_a_frame(client, rng):
    with descriptors(client, OPEN_STREAM):
        client.sendall(frame(bytes(1 << 20))[:1000])
        while True:
            client.sendall(b"\0")
            yield


def stops_halfway_through_a_sample(client, rng):
    with descriptors(client, OPEN_WRITER):
        exchange(client, PUT)
        while True:
            yield


def stops_reading_replies(client, rng):
    with descriptors(client, OPEN_STREAM):
        client.setblocking(False)
        while True:
            with contextlib.suppress(BlockingIOError):
                client.send(frame(message(5, NUMBERS)) * 1000)
            yield


@pytest.mark.parametrize("flag", ["--page-cache=1G", "--page-cache=0"])
def test_faulty_clients_harm_no_other(start_daemon, flag):
    daemon, rng = start_daemon(flag, "--threads=1"), random.Random(0)
    with daemon.connect() as cache:
        dataset = write_numbered(cache)

        def contents():
            with dataset.rows(25, framework="numpy") as loader:
                for batch in loader:
                    yield batch["id"].tolist(), batch["x"].tolist()

        due = list(contents())
        for number, behaviour in enumerate(
            [
                scribbles_on_its_ring,
                never_hears_its_bell,
                sends_half_a_frame,
                stops_halfway_through_a_sample,
                stops_reading_replies,
            ]
        ):
            with connect(daemon) as client, contextlib.closing(behaviour(client, rng)) as turns:
                assert [batch for _, batch in zip(turns, contents(), strict=False)] == due
                with cache.writer("other") as writer:
                    writer.add(numbered_sample(number), number)
                assert cache.status()["memory"]["used_bytes"] > 0
            wait_until(lambda: cache.status()["memory"]["used_bytes"] == 0)
        assert cache.dataset("other").keys() == list(range(5))
