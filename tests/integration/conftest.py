import signal

import pytest
from support import Daemon, write_numbered


@pytest.fixture
def start_daemon(tmp_path):
    """Starts daemons, and at the end checks that each stops cleanly unless the test killed it."""
    daemons = []

    def start(*flags, name="node", **options):
        daemons.append(Daemon(tmp_path / name, *flags, **options))
        return daemons[-1]

    yield start
    for daemon, code in [(daemon, daemon.stop()) for daemon in daemons]:
        assert code in (0, -signal.SIGKILL), daemon.log.read_text()


@pytest.fixture
def daemon(start_daemon, request):
    """An indirect parameter is its --memory."""
    return start_daemon(*(["--memory", request.param] if hasattr(request, "param") else []))


@pytest.fixture
def cache(daemon):
    with daemon.connect(timeout=20) as connection:
        yield connection


@pytest.fixture
def numbers(cache):
    """1,000 numbered rows in 100 samples."""
    return write_numbered(cache)
