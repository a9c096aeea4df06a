import os

import pytest
from s3 import Server, obstacle
from support import free_ports


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """One server for all tests, so each takes a location of its own: `s3.url(name)`."""
    if reason := obstacle():
        pytest.skip(reason)
    with Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def proxy(s3):
    """The same bucket, with the delays and faults that `proxy.set(...)` asks for."""
    with s3.proxy() as proxy:
        yield proxy


@pytest.fixture
def no_aws(monkeypatch, tmp_path):
    """No credentials, and a closed port in place of the machine's metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
