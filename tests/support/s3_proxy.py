"""An HTTP proxy that gives a server on loopback a distant store's delays, limits and faults.

Bodies pass through `splice`, so they cost little CPU. Each line of standard input is a JSON message
from `Proxy` in s3.py, and is answered with the counts. The process ends with its input.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import random
import re
import socket
import struct
import sys
import threading
import time
from http.client import HTTPConnection

PIECE = 1 << 20


@dataclasses.dataclass
class Settings:
    latency: float = 0
    """Seconds added to each request."""
    connection_rate: float = float("inf")
    total_rate: float = float("inf")
    """Bytes a second."""

    # Each fault is the share of requests that meet it.
    unavailable: float = 0
    """503 SlowDown."""
    expired: float = 0
    """400 ExpiredToken."""
    reset: float = 0
    """The connection is reset, and the server never sees the request."""
    lost_reply: float = 0
    """The server carries the request out, and then the connection is reset."""
    short: float = 0
    """The reply's body ends halfway."""
    stall: float = 0
    stall_seconds: float = 5

    match: str = ""
    """Faults meet only requests whose first line has this pattern, such as "GET .*/data/"."""
    max_faults: float = float("inf")
    """Faults stop when `Counts.faults` reaches this."""
    ignore_conditions: bool = False
    """A put with If-None-Match overwrites, as it does in a store without conditional puts."""


@dataclasses.dataclass
class Counts:
    requests: int = 0
    methods: dict = dataclasses.field(default_factory=dict)
    downloaded: int = 0
    uploaded: int = 0
    """Bytes of bodies."""
    faults: int = 0


FAULTS = ["unavailable", "expired", "reset", "lost_reply", "short", "stall"]
ERRORS = {"unavailable": (503, "SlowDown"), "expired": (400, "ExpiredToken")}


class Link:
    """When the bytes given to a link so far will have crossed it."""

    free = 0.0

    def carry(self, size, rate):
        # A little credit makes up for sleeps that overshoot.
        self.free = max(self.free, time.monotonic() - 0.005) + size / rate
        return self.free


class Network:
    """What the connections share."""

    def __init__(self, port, filer_port):
        self.port, self.filer_port = port, filer_port
        self.settings, self.counts = Settings(), Counts()
        self.lock, self.link, self.random = threading.Lock(), Link(), random.Random(0)

    def admit(self, line):
        """Counts a request, and gives the fault that it meets, if any."""
        with self.lock:
            settings, counts, method = self.settings, self.counts, line.split()[0]
            counts.requests += 1
            counts.methods[method] = counts.methods.get(method, 0) + 1
            if counts.faults < settings.max_faults and re.search(settings.match, line):
                draw = self.random.random()
                for fault in FAULTS:
                    if (draw := draw - getattr(settings, fault)) < 0:
                        counts.faults += 1
                        return fault
        return None

    def carry(self, size, link, direction):
        with self.lock:
            setattr(self.counts, direction, getattr(self.counts, direction) + size)
            done = max(
                self.link.carry(size, self.settings.total_rate),
                link.carry(size, self.settings.connection_rate),
            )
        if (wait := done - time.monotonic()) > 0:
            time.sleep(wait)

    def delete(self, path):
        """If-None-Match is signed and cannot be dropped, so the object goes instead."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self.filer_port)) as filer:
            filer.request("DELETE", f"/buckets{path}")
            filer.getresponse().read()


def read_until(source, end):
    """Takes nothing from the socket beyond `end`, so that the rest can be spliced."""
    text = b""
    while not text.endswith(end):
        if not (ahead := source.recv(4096, socket.MSG_PEEK)):
            raise ConnectionResetError
        at = (text + ahead).find(end)
        text += source.recv(len(ahead) if at < 0 else at + len(end) - len(text))
    return text


def read_head(source):
    """Its bytes, its first line and its headers."""
    head = read_until(source, b"\r\n\r\n")
    first, *lines = head.decode("latin-1").strip().split("\r\n")
    pairs = (line.lower().partition(":") for line in lines)
    return head, first, {name: value.strip() for name, _, value in pairs}


class Connection:
    def __init__(self, network, client, server, pipe):
        self.network, self.client, self.server, self.pipe = network, client, server, pipe
        self.link = Link()

    def move(self, source, target, size):
        direction = "uploaded" if source is self.client else "downloaded"
        while size:
            if not (piece := os.splice(source.fileno(), self.pipe[1], min(size, PIECE))):
                raise ConnectionResetError
            size -= piece
            self.network.carry(piece, self.link, direction)
            while piece:
                piece -= os.splice(self.pipe[0], target.fileno(), piece)

    def move_body(self, source, target, headers):
        if headers.get("transfer-encoding") != "chunked":
            self.move(source, target, int(headers.get("content-length", 0)))
            return
        size = None
        while size != 0:
            target.sendall(line := read_until(source, b"\r\n"))
            size = int(line.split(b";")[0], 16)
            self.move(source, target, size)
            target.sendall(read_until(source, b"\r\n"))

    def refuse(self, method, headers, status, code):
        if "expect" not in headers:
            self.client.recv(int(headers.get("content-length", 0)), socket.MSG_WAITALL)
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        head = f"HTTP/1.1 {status} {code}\r\nConnection: close\r\nContent-Length: {len(body)}"
        self.client.sendall(f"{head}\r\n\r\n{'' if method == 'HEAD' else body}".encode())

    def reset(self):
        self.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def exchange(self):
        """Passes on one request and its reply. True if the connection can take another."""
        head, line, headers = read_head(self.client)
        method, path, _ = line.split()
        settings, fault = self.network.settings, self.network.admit(line)
        time.sleep(settings.latency + (settings.stall_seconds if fault == "stall" else 0))
        if fault in ERRORS:
            return self.refuse(method, headers, *ERRORS[fault])
        if fault == "reset":
            return self.reset()
        if settings.ignore_conditions and method == "PUT" and "if-none-match" in headers:
            self.network.delete(path)
        self.server.sendall(head)
        if "expect" in headers:
            self.client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.move_body(self.client, self.server, headers)
        status = "100"
        while status == "100":
            head, line, headers = read_head(self.server)
            status = line.split()[1]
        if fault == "lost_reply":
            return self.reset()
        self.client.sendall(head)
        if method != "HEAD" and status not in ("204", "304"):
            if fault == "short":
                half = int(headers.get("content-length", 0)) // 2
                return self.move(self.server, self.client, half)
            self.move_body(self.server, self.client, headers)
        return headers.get("connection") != "close"


def serve(network, client):
    with contextlib.suppress(ConnectionError), client, contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_connection(("127.0.0.1", network.port)))
        pipe = os.pipe()
        for end, side in zip(pipe, (client, server), strict=True):
            stack.callback(os.close, end)
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Beyond a user's allowance of pipe memory, a pipe keeps its usual size.
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, PIECE)
        connection = Connection(network, client, server, pipe)
        while connection.exchange():
            pass


def accept(network, listener):
    while True:
        threading.Thread(target=serve, args=(network, listener.accept()[0]), daemon=True).start()


def main():
    network = Network(*map(int, sys.argv[1:]))
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=accept, args=(network, listener), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for message in map(json.loads, sys.stdin):
        with network.lock:
            network.settings = dataclasses.replace(network.settings, **message.get("settings", {}))
            counts = dataclasses.asdict(network.counts)
            if message.get("reset"):
                network.counts = Counts()
        print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    main()
