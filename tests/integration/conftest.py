import signal

import pytest
from support import Daemon, run, write_numbered

SLOW_DISK = """
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pread64(int fd, void *out, size_t size, off_t offset) {
    static pthread_mutex_t head = PTHREAD_MUTEX_INITIALIZER;
    if (size > 16384) {
        pthread_mutex_lock(&head);
        usleep(size / 64);
        pthread_mutex_unlock(&head);
    }
    return syscall(SYS_pread64, fd, out, size, offset);
}
"""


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


@pytest.fixture
def slow(start_daemon, tmp_path):
    """A daemon whose disk gives at most 64 MB a second."""
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "slow.so", input=SLOW_DISK)
    return start_daemon("--page-cache=0", prefix=("env", f"LD_PRELOAD={tmp_path / 'slow.so'}"))
