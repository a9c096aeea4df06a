import contextlib
import faulthandler
import os
import signal
import socket
import time

import pytest
import pytest_timeout
from support import Daemon, kill_descendants, preloading, write_numbered

SLOW_DISK = """
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>
int io_uring_queue_init(void) { return -1; }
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


# Files that compile, install, train or launch ranks. They start first, so that no worker is left
# alone with one at the end.
LONGEST = """slurm docs install examples capture transformers_ranks meshes transformers devices
    tools location_kills differential bucket_example frameworks launchers fill_nodes nodes model
    kubernetes jax readme"""
LIMIT = pytest.StashKey()
STDERR = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked as long")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes a minute, and a shorter test covers most of it")
    # A shell's background job ignores SIGINT, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.stash[STDERR] = os.dup(2)
    # A test that forgets its storage options then reaches a closed port, and no cloud.
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    config.add_cleanup(closed.close)
    for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
        os.environ[name] = f"http://127.0.0.1:{closed.getsockname()[1]}"
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("long"):
            item.add_marker(pytest.mark.skip(reason="it is long; `./dev test --long` runs it"))
    if hasattr(config, "workerinput"):
        places = {f"test_{name}": place for place, name in enumerate(LONGEST.split())}
        items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_timeout_set_timer(item, settings):
    """The plugin's own timer rings once, and never after a failure, so a test that then waits for
    a child would hang. `time_limit` takes its place."""
    item.stash[LIMIT] = time.clock_gettime(time.CLOCK_BOOTTIME), settings
    return True


@contextlib.contextmanager
def time_limit(item):
    """At its timeout a test fails, and the processes that it started are killed. Each wait in its
    clean-up gets a tenth as long again. A test that no signal reaches ends the whole process."""
    start, settings = item.stash[LIMIT]
    grace = max(settings.timeout / 10, 1)
    left = max(start + settings.timeout - time.clock_gettime(time.CLOCK_BOOTTIME), grace)

    def expire(number, frame):
        __tracebackhide__ = True
        if not pytest_timeout.is_debugging():
            kill_descendants(since=start)
            pytest_timeout.timeout_sigalrm(item, settings)

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, left, grace)
    faulthandler.dump_traceback_later(left + 5 * grace, exit=True, file=item.config.stash[STDERR])
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with time_limit(item) if LIMIT in item.stash else contextlib.nullcontext():
        return (yield)


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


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
    return start_daemon("--page-cache=0", prefix=preloading(tmp_path, SLOW_DISK))
