"""A real S3 server on loopback, and a proxy that makes it slow or faulty."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

from support import free_ports

BUCKET = "bucket"
KEYS = {
    "owner": ("owner-key-id", "owner-secret-4f1c9b7e", ["Admin", "Read", "List", "Write"]),
    "reader": ("reader-key-id", "reader-secret-8a2d6c05", ["Read", "List"]),
    "stranger": ("stranger-key-id", "stranger-secret-37e0b1d9", ["Read:another-bucket"]),
}


def obstacle():
    """Why there can be no server, if so."""
    if not shutil.which("weed"):
        return "SeaweedFS's `weed` is not on PATH; with micromamba, ./dev installs it"
    return None


class Endpoint:
    """How a client reaches the bucket."""

    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def url(self, name):
        return f"s3://{BUCKET}/{name}"

    def options_of(self, user):
        """The `storage_options` of one of KEYS."""
        key, secret, _ = KEYS[user]
        return {
            "endpoint": self.endpoint,
            "access_key_id": key,
            "secret_access_key": secret,
            "region": "us-east-1",
            "allow_http": "true",
        }

    @property
    def options(self):
        return self.options_of("owner")

    @property
    def environment(self):
        """The same as variables, for obstore and boto3."""
        return {f"AWS_{name.upper()}": value for name, value in self.options.items()} | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def store(self, name=None):
        """obstore's view of the objects under `url(name)`."""
        from obstore.store import S3Store

        options = self.options
        client = {"allow_http": options.pop("allow_http")}
        return S3Store(BUCKET, prefix=name, config=options, client_options=client)


class Server(Endpoint):
    """SeaweedFS in one process, with one empty bucket. It dies with the thread that starts it."""

    def __init__(self, folder):
        self.log = folder / "log"
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": may}
            for name, (key, secret, may) in KEYS.items()
        ]
        (folder / "keys.json").write_text(json.dumps({"identities": identities}))
        services = ["master", "volume", "filer", "s3"]
        names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port, self.filer_port = ports["s3.port"], ports["filer.port"]
        self.sockets = [
            Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock")
            for service in services
        ]
        flags = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "filer.saveToFilerLimit": 32768,
            "s3": "true",
            "s3.config": "keys.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = ["setpriv", "--pdeathsig=KILL", "weed", "-logtostderr", "server"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *(f"-{name}={value}" for name, value in flags.items())],
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        self._wait_for(self.filer_port, "POST", f"/buckets/{BUCKET}/")
        self._wait_for(self.port, "GET", "/status")
        # The first write waits for the server to make its volumes.
        self.store().put("first", bytes(4096))
        self.store().delete("first")

    def _wait_for(self, port, method, path):
        deadline = time.monotonic() + 120
        while True:
            with (
                contextlib.suppress(ConnectionError),
                contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection,
            ):
                connection.request(method, path)
                if connection.getresponse().status < 300:
                    return
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def cpu_seconds(self):
        words = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return (int(words[13]) + int(words[14])) / os.sysconf("SC_CLK_TCK")

    def proxy(self, **settings):
        return Proxy(self, **settings)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        for path in self.sockets:
            path.unlink(missing_ok=True)


class Proxy(Endpoint):
    """The same bucket behind a process of its own. `Settings` in s3_proxy.py lists the settings."""

    def __init__(self, server, **settings):
        script = Path(__file__).with_name("s3_proxy.py")
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(server.port), str(server.filer_port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.port = int(self.process.stdout.readline())
        self.set(**settings)

    def _ask(self, **message):
        print(json.dumps(message), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def set(self, **settings):
        """Changes these settings and keeps the others."""
        self._ask(settings=settings)

    def counts(self, reset=False):
        """`Counts` in s3_proxy.py as a dict, since the start or the last reset."""
        return self._ask(reset=reset)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()
