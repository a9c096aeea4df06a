"""The `latentd` and `latentctl` programs, which are installed inside the package."""

import os
import signal
import sys
from typing import NoReturn


def path(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", name)


def _become(name: str) -> NoReturn:
    # Python ignores SIGPIPE, and `latentctl ls | head` should end as any program does.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(path(name), [name, *sys.argv[1:]])


def latentd() -> NoReturn:
    _become("latentd")


def latentctl() -> NoReturn:
    # `import` and `export` come back to this package.
    os.environ["LATENTD_PYTHON"] = sys.executable
    _become("latentctl")
