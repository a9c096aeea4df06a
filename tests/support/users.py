"""A daemon that runs as a user of its own, and clients that are other users."""

import ctypes
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import PROGRAMS, Daemon, run

SERVICE, ALICE, BOB, CAROL, LAB = 60_000, 60_001, 60_002, 60_003, 60_100
PR_SET_DUMPABLE = 4
libc = ctypes.CDLL(None)


def setpriv(uid, groups=()):
    listed = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", listed]


def become(uid, gid, groups):
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)
    libc.setfsuid(0)
    libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)


@contextmanager
def acting_as(uid, groups=()):
    """Sockets connected meanwhile have this user's credentials. Files are still opened as root,
    because the interpreter may be installed where only root can read it."""
    before = os.geteuid(), os.getegid(), os.getgroups()
    try:
        become(uid, uid, groups)
        yield
    finally:
        become(*before)


@contextmanager
def open_folder():
    """One that every user can enter and write in, with a copy of the programs."""
    if os.geteuid() != 0 or run(*setpriv(ALICE), "true", check=False).returncode:
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o1777)
        for program in ("latentd", "latentctl"):
            shutil.copy(PROGRAMS / program, name)
            os.chmod(Path(name, program), 0o755)
        yield Path(name)


class SharedDaemon(Daemon):
    def __init__(self, folder, *flags):
        self.folder = folder
        super().__init__(folder, *flags, prefix=setpriv(SERVICE))

    def start(self):
        super().start()
        self.socket.chmod(0o666)

    @contextmanager
    def cache_of(self, uid, groups=()):
        with acting_as(uid, groups), self.connect(timeout=20) as cache:
            yield cache

    def ctl_of(self, uid, *arguments, groups=()):
        program = [self.folder / "latentctl", "--socket", self.socket]
        return run(*setpriv(uid, groups), *program, *arguments, check=False)


@contextmanager
def shared_daemon(*flags):
    with open_folder() as folder:
        daemon = SharedDaemon(folder, *flags)
        try:
            yield daemon
        finally:
            assert daemon.stop() == 0, daemon.log.read_text()
