"""No test outlives its timeout, even in a shell's background job."""

import os
import sys

from support import ROOT, is_alive, run

TESTS = """
import ctypes, pathlib, signal, subprocess, threading
import pytest

pytestmark = pytest.mark.timeout(0.5)

@pytest.mark.timeout(60)
def test_ctrl_c():
    with subprocess.Popen(["sleep", "600"]) as child:
        child.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

def test_waiting_for_a_child():
    with subprocess.Popen(["sh", "-c", "sleep 600 & echo $! > grandchild; wait"]) as child:
        child.wait()

@pytest.fixture
def endless_teardown():
    yield
    threading.Event().wait()

def test_waiting_after_a_failure(endless_teardown):
    assert False

def test_deaf_to_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    ctypes.PyDLL(None).sleep(600)
"""


def test_every_kind_of_hang_ends(tmp_path):
    (tmp_path / "test_hangs.py").write_text(TESTS)
    pytest = [sys.executable, "-m", "pytest", "-v", "-p", "pytest_timeout", "-p", "conftest"]
    folders = f"{ROOT}/tests/python:{ROOT}/tests/support"
    settings = {"PYTHONPATH": folders, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = run(
        *["sh", "-c", '"$@" & wait $!', "sh", *pytest],
        check=False,
        cwd=tmp_path,
        env=os.environ | settings,
    )
    assert "test_ctrl_c PASSED" in result.stdout
    assert "test_waiting_for_a_child FAILED" in result.stdout
    assert not is_alive(int((tmp_path / "grandchild").read_text()))
    assert "test_waiting_after_a_failure ERROR" in result.stdout
    assert "in test_deaf_to_signals" in result.stderr
    assert result.returncode == 1
