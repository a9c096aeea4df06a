"""connect(store=...)."""

import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from support import ids, is_alive, latentctl, python, run, stop_embedded, wait_until, write_numbered

import latentd


@pytest.fixture
def store(tmp_path):
    """A path that is too long for a socket address, with spaces and accents."""
    path = tmp_path / ("a very long folder, naïve café " * 5) / "ストア"
    yield path
    if (path / "latentd.sock").exists():
        stop_embedded(path)


def test_eight_processes_starting_at_once_share_one_daemon(store):
    code = """
import sys, latentd
print(flush=True)
sys.stdin.read()
with latentd.connect(store=sys.argv[1]) as cache, cache.writer("d") as writer:
    writer.add({"x": [1]}, int(sys.argv[2]))
    print(cache.status()["pid"])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    clients = [
        subprocess.Popen([sys.executable, "-c", code, store, str(n)], **pipes) for n in range(8)
    ]
    for client in clients:
        client.stdout.readline()
    for client in clients:
        client.stdin.close()
    pids = {int(client.stdout.read()) for client in clients}
    assert [client.wait() for client in clients] == [0] * 8
    assert len(pids) == 1
    assert latentd.connect(store=store).dataset("d").keys() == list(range(8))


def test_the_daemon_outlives_its_starter_and_keeps_nothing_of_it(store, tmp_path):
    code = """
import os, signal, sys, latentd
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
os.set_inheritable(os.open("kept by the starter", os.O_CREAT), True)
print(latentd.connect(store=os.path.relpath(sys.argv[1])).status()["pid"], flush=True)
os.killpg(0, signal.SIGKILL)
"""
    # Reading to the end of the pipes would hang if the daemon had kept them.
    pid = int(python(code, store, cwd=tmp_path, start_new_session=True, check=False).stdout)
    with latentd.connect(store=store) as cache:
        assert cache.status()["pid"] == pid
        held = run("ls", "-l", f"/proc/{pid}/fd", check=False).stdout
        assert "latentd.lock" in held
        assert "starter" not in held
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert stat.S_IMODE(store.stat().st_mode) == 0o700


def test_it_exits_when_idle_and_starts_again(store):
    with latentd.connect(store=store) as cache:
        digest, pid = write_numbered(cache).digest, cache.status()["pid"]
    wait_until(lambda: not is_alive(pid))
    assert digest in latentctl("--store", store, "show", "numbers").stdout


def test_its_client_starts_it_again_after_a_kill(store, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with latentd.connect(store=store.relative_to(tmp_path)) as cache:
        monkeypatch.chdir(store.parent)
        dataset = write_numbered(cache)
        expected, seen = ids(dataset.rows(10)), []
        for step, batch in enumerate(dataset.rows(10)):
            seen.append(batch["id"].tolist())
            if step in (5, 50):
                os.kill(cache.status()["pid"], signal.SIGKILL)
        assert seen == expected


def test_it_joins_a_daemon_that_listens_elsewhere(daemon):
    assert latentd.connect(store=daemon.store).status()["pid"] == daemon.pid


def test_a_store_that_cannot_be_made_says_why(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"could not start: cannot make the store.*Not a directory"):
        latentd.connect(store=tmp_path / "file" / "store")
    with pytest.raises(ValueError, match="not both"):
        latentd.connect(tmp_path / "socket", store=tmp_path)


def test_the_daemon_has_the_jobs_cpus_and_not_its_starters(store):
    code = """
import os, sys, latentd
os.sched_setaffinity(0, range(os.cpu_count()))
job = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(job)])
status = latentd.connect(store=sys.argv[1]).status()
assert os.sched_getaffinity(status["pid"]) == job
print(len(job), status["threads"])
"""
    cpus, threads = map(int, python(code, store, timeout=60).stdout.split())
    if cpus == 1:
        pytest.skip("the job has one CPU")
    assert threads > 1


@pytest.mark.parametrize("fate", ["deleted", "emptied", "moved", "made again"])
def test_a_cache_never_reaches_a_second_daemon(store, tmp_path, fate):
    with latentd.connect(store=store) as cache:
        write_numbered(cache, keys=[0])
        pid = cache.status()["pid"]
        if fate == "moved":
            store.rename(tmp_path / "elsewhere")
        elif fate == "emptied":
            run("find", store, "-mindepth", "1", "-delete")
        else:
            shutil.rmtree(store)
        if fate == "made again":
            latentd.connect(store=store).close()
        with pytest.raises(latentd.StorageError, match=r"was deleted or moved.*connect again"):
            cache.writer("other")
        assert cache.status()["pid"] == pid
        assert (store / "latentd.sock").exists() == (fate == "made again")
        if fate == "moved":
            (tmp_path / "elsewhere").rename(store)
            assert len(write_numbered(cache, "other", keys=[0])) == 1
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_alive(pid))
