import pytest
from s3 import Server, obstacle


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
