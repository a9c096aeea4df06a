"""Nothing is acknowledged, or shown, that the disk has not confirmed."""

import pytest
from support import numbered_sample, run, same_bits

import latentd

# Fails the sync of any file whose path has the text that the link $REFUSED points to.
REFUSING_DISK = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int fdatasync(int fd) {
    char link[64], path[4096] = "", refused[64] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(getenv("REFUSED"), refused, 63) > 0 && readlink(link, path, 4095) > 0 &&
        strstr(strrchr(path, '/'), refused))
        return errno = EIO, -1;
    return syscall(SYS_fdatasync, fd);
}
"""


def sample(key):
    return numbered_sample(key, rows=10, width=4096)


@pytest.mark.parametrize("refused", ["segment-", "index.mdb"])
@pytest.mark.parametrize("asked", [True, False], ids=["flush", "full ring"])
def test_a_failed_sync_is_never_acknowledged(start_daemon, tmp_path, refused, asked):
    shim, switch = tmp_path / "disk.so", tmp_path / "refused"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", shim, input=REFUSING_DISK)
    daemon = start_daemon("--memory=8M", prefix=("env", f"LD_PRELOAD={shim}", f"REFUSED={switch}"))
    with daemon.connect() as cache, cache.writer("d") as writer:
        writer.add(sample(0), 0)
        writer.flush()
        switch.symlink_to(refused)
        accepted = [0]

        def write():
            for key in range(1, 2 if asked else 20):
                writer.add(sample(key), key)
                accepted.append(key)
            assert asked, "the writer used its ring again without a sync"
            writer.flush()

        with pytest.raises(latentd.StorageError, match="Input/output error"):
            write()
        assert daemon.report("show", "d")["uncommitted"] == 1
        switch.unlink()
        writer.commit()
        dataset = cache.dataset("d")
        assert dataset.keys() == accepted
        assert all(same_bits(dataset.read(key, "numpy")["x"], sample(key)["x"]) for key in accepted)
