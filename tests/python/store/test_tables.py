"""Derived tables on a disk that has no room for them, which a limit on the size of files mimics."""

import pytest

import latentd


def test_a_table_too_large_for_the_disk_does_not_take_all_memory(start_daemon):
    daemon = start_daemon(prefix=("prlimit", f"--fsize={256 << 20}"))
    assert daemon.ctl("mock", "wide", "--tokens=32768", "--width=16384").returncode == 0
    with daemon.connect() as cache:
        with pytest.raises(
            latentd.StorageError, match=r"no room for a table of 1.*free some space"
        ):
            cache.dataset("wide").rows(8, framework="numpy")
        assert cache.status()["memory"]["used_bytes"] == 0
