"""File systems without O_TMPFILE and RENAME_EXCHANGE, which a shim refuses."""

import os

import pytest
from support import flat, ids, numbered_sample, python, run, stop_embedded, write_numbered

SHIM = """
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>
int openat64(int folder, const char *name, int flags, int mode) {
    if ((flags & O_TMPFILE) == O_TMPFILE)
        return errno = EOPNOTSUPP, -1;
    return syscall(SYS_openat, folder, name, flags, mode);
}
int __openat64_2(int folder, const char *name, int flags) {
    return openat64(folder, name, flags, 0);
}
static int renames = -1; /* Since an exchange was refused. */
int renameat2(int from, const char *old, int to, const char *new, unsigned flags) {
    renames = 0;
    return errno = EINVAL, -1;
}
int renameat(int from, const char *old, int to, const char *new) {
    const char *fault = getenv("FAULT");
    if (renames >= 0 && fault && ++renames == atoi(getenv("RENAME"))) {
        if (!strcmp(fault, "crash"))
            kill(getpid(), SIGKILL);
        return errno = EIO, -1;
    }
    return syscall(SYS_renameat2, from, old, to, new, 0);
}
int fstatfs64(int fd, struct statfs64 *disk) {
    int result = syscall(SYS_fstatfs, fd, disk);
    if (getenv("GVISOR"))
        disk->f_type = 0x01021997;
    return result;
}
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    path = tmp_path_factory.mktemp("shim") / "container.so"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", path, input=SHIM)
    return path


def served(cache, name="numbers"):
    return sorted(flat(ids(cache.dataset(name).rows(10, framework="numpy"))))


def test_tables_are_kept_and_shuffle_works(start_daemon, shim):
    daemon = start_daemon(prefix=("env", f"LD_PRELOAD={shim}"))
    folder = daemon.store / "datasets" / "numbers"
    with daemon.connect() as cache:
        write_numbered(cache, keys=range(40), rows=100, width=2048)
        assert served(cache) == list(range(4000))
        tables = list(folder.glob("table-*"))
        assert len(tables) == 2
        links = {path: folder.parent.parent / path.name for path in tables}
        for path, link in links.items():
            os.link(path, link)
        daemon.restart()
        assert served(cache) == list(range(4000))
        assert all(path.samefile(link) for path, link in links.items())
        result = daemon.ctl("shuffle", "numbers", "mixed", "--memory=8M")
        assert result.returncode == 0, result.stderr
        assert served(cache, "mixed") == list(range(4000))
    assert not list(daemon.store.glob("datasets/*/.*"))


@pytest.mark.parametrize(
    ("fault", "rename"), [("none", 0)] + [(f, n) for f in ("crash", "fail") for n in (1, 2, 3)]
)
def test_a_compaction_is_whole_or_undone(start_daemon, shim, fault, rename):
    variables = [f"LD_PRELOAD={shim}", f"FAULT={fault}", f"RENAME={rename}"]
    daemon = start_daemon(prefix=("env", *variables))
    with daemon.connect() as cache:
        write_numbered(cache)
        with cache.writer("numbers") as writer:
            writer.add(numbered_sample(100), key=100)
        result = daemon.ctl("compact", "numbers", "--drop-old-versions")
        assert (result.returncode == 0) == (rename == 0 or (fault, rename) == ("fail", 3))
        if fault == "crash":
            daemon.process.wait(20)
            daemon.start()
        assert served(cache) == list(range(1010))
        assert len(cache.show("numbers")["versions"]) == (2 if rename in (1, 2) else 1)
        assert os.listdir(daemon.store / "datasets") == ["numbers"]


def test_a_private_daemon_takes_the_users_word_that_a_disk_is_local(shim, tmp_path):
    code = "import sys, latentd; print(latentd.connect(store=sys.argv[1]).datasets())"
    environment = os.environ | {"LD_PRELOAD": str(shim), "GVISOR": "1"}
    refused = python(code, tmp_path, env=environment, check=False, timeout=60)
    assert "network file system (9P)" in refused.stderr
    assert "LATENTD_STORE_IS_LOCAL=1" in refused.stderr
    environment["LATENTD_STORE_IS_LOCAL"] = "1"
    assert python(code, tmp_path, env=environment, timeout=60).stdout == "[]\n"
    stop_embedded(tmp_path)
