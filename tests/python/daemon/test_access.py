"""Real, different users on one daemon."""

import json
import os
import random
import re
import stat
from pathlib import Path

import numpy as np
import pytest
from support import (
    flat,
    flip_byte_after,
    ids,
    numbered_sample,
    run,
    stop_embedded,
    wait_until,
    write_numbered,
)
from users import ALICE, BOB, CAROL, LAB, SERVICE, acting_as, open_folder, setpriv, shared_daemon

import latentd

NUMPY = {"framework": "numpy"}
SECRET = "hush"
READS = [["show"], ["verify"], ["share"], ["plan", "--batch-size=2"]]
WRITES = [["verify", "--repair"]]
OWNS = [["compact"], ["share", "--read=everyone"], ["quota", "1G"], ["rm"], ["rm", "--force"]]


@pytest.fixture
def node():
    with shared_daemon() as daemon:
        with daemon.cache_of(ALICE) as alice, alice.writer("d", {SECRET: SECRET}) as writer:
            for key in range(8):
                writer.add({SECRET: np.ones((4, 4), "f4")}, f"{SECRET}{key}", SECRET)
        yield daemon


def right_of(node, uid, groups=()):
    with node.cache_of(uid, groups) as cache:
        try:
            cache.dataset("d").read(f"{SECRET}0", "numpy")
        except PermissionError:
            assert cache.datasets() == []
            return "none"
        assert cache.datasets() == ["d"]
        try:
            cache.writer("d").close()
        except PermissionError:
            return "read"
        return "write"


@pytest.mark.parametrize(
    ("grant", "allowed"), [("--revoke", []), ("--read", READS), ("--write", READS + WRITES)]
)
def test_each_command_needs_its_right(node, grant, allowed):
    assert node.ctl_of(ALICE, "share", "d", grant, BOB).returncode == 0
    for command in READS + WRITES + OWNS:
        result = node.ctl_of(BOB, command[0], "d", *command[1:])
        assert result.returncode == (command not in allowed), (command, result.stderr)
        assert command in allowed or f"belongs to uid {ALICE}" in result.stderr
        assert allowed or SECRET not in result.stdout + result.stderr
    assert node.ctl_of(BOB, "shuffle", "d", "copy").returncode == (not allowed)
    if allowed:
        assert node.report("show", "copy")["owner"] == BOB
        assert node.ctl_of(ALICE, "show", "copy").returncode == 1
    assert f"of uid {BOB} was denied 'd'" in node.log.read_text()
    for command in OWNS[:-1]:
        assert node.ctl_of(ALICE, command[0], "d", *command[1:]).returncode == 0


def test_each_request_is_checked_and_not_only_the_opening(node):
    node.ctl("share", "d", "--read", BOB)
    with node.cache_of(BOB) as bob:
        dataset, listed = bob.dataset("d"), bob.dataset("d")
        listed.keys()
        with acting_as(0):
            node.ctl("share", "d", "--revoke", BOB)
        for attempt in [
            dataset.keys,
            lambda: dataset.meta(f"{SECRET}0"),
            lambda: dataset.read(f"{SECRET}0", "numpy"),
            lambda: listed.select([f"{SECRET}0"]),
            lambda: dataset.rows(2, **NUMPY),
            lambda: dataset.samples(2, **NUMPY),
            lambda: dataset.packs(8, **NUMPY),
            lambda: bob.writer("d", {"other": "fingerprint"}),
            lambda: bob.fill("d", ["a"], list, progress=False),
            lambda: bob.mock("d"),
        ]:
            with pytest.raises(latentd.AccessError, match=f"uid {BOB} may not") as caught:
                attempt()
            assert SECRET not in str(caught.value)


def test_reports_show_a_stranger_nothing_of_a_dataset(node):
    with node.cache_of(ALICE) as alice, alice.writer(SECRET) as writer:
        writer.add({"x": np.ones((4, 4), "f4")})
        writer.commit()
        with alice.dataset(SECRET).rows(2, **NUMPY), acting_as(0):
            for command in (["status"], ["ls"], ["metrics"], ["show", "absent"]):
                for uid, sees in ((BOB, False), (ALICE, True), (SERVICE, True), (0, True)):
                    result = node.ctl_of(uid, *command, "--json")
                    assert (SECRET in result.stdout) == sees, (command, uid)
            status = json.loads(node.ctl_of(BOB, "status", "--json").stdout)
    assert status["datasets"] == status["streams"] == status["writers"] == []


def test_rights_follow_the_grants_through_compactions_and_restarts(node):
    rng, grants = random.Random(8), {}
    people = {BOB: (), CAROL: (LAB - 1, LAB)}
    covers = {BOB: [BOB, f"@{BOB}", "everyone"], CAROL: [CAROL, f"@{LAB}", "everyone"]}
    order = ["none", "read", "write"]
    seen = set()
    for step in range(30):
        who, right = rng.choice(flat(covers.values())), rng.choice(["none", *order])
        grants[who] = right
        with node.cache_of(ALICE) as alice:
            report = alice.share("d", **{right.replace("none", "revoke"): who})
        assert len(report["shared"]) == sum(right != "none" for right in grants.values())
        if step % 5 == 3:
            wait_until(lambda: node.ctl("compact", "d").returncode == 0)
        if step % 10 == 9:
            node.restart()
        for uid, groups in people.items():
            expected = max((grants.get(who, "none") for who in covers[uid]), key=order.index)
            assert right_of(node, uid, groups) == expected, (step, uid, grants)
            seen.add(expected)
    assert seen == set(order)


def test_revoking_ends_only_the_loaders_and_writers_that_lose_their_right(node):
    with node.cache_of(ALICE) as alice:
        write_numbered(alice, "n")
        alice.share("n", write=[BOB, CAROL])
    with node.cache_of(CAROL) as carol:
        kept = carol.dataset("n").rows(1, **NUMPY)
        with node.cache_of(BOB) as bob:
            batches, writer = iter(bob.dataset("n").rows(1, **NUMPY)), bob.writer("n")
            next(batches)
            with acting_as(0):
                node.ctl("share", "n", "--revoke", BOB, "--read", CAROL)
            with pytest.raises(latentd.AccessError, match="may not read"):
                list(batches)
            with pytest.raises(latentd.AccessError, match="may not write"):
                writer.add(numbered_sample(100), 100)
            with pytest.raises(latentd.AccessError):
                writer.close()
        assert (len(ids(kept)), kept.stats()["reconnections"]) == (1000, 0)
    assert re.search(rf"access to 'n' \(none for uid {BOB}, .*ended 2 conn", node.log.read_text())


def ring_bytes():
    """Everything in the rings that this process has mapped."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "memfd:latentd-ring" in line:
                start, end = (int(number, 16) for number in line.split()[0].split("-"))
                yield os.pread(memory.fileno(), min(end - start, 4 << 20), start)


def test_a_ring_holds_nothing_of_another_user():
    """With one thread, Bob's error is made on the very stack that made Alice's longer one."""
    text = np.frombuffer(SECRET.encode() * 1024, "u1").reshape(4, -1)
    with shared_daemon("--threads=1") as node:
        for uid, key, x in ((ALICE, SECRET * 60, text), (BOB, "b", np.full_like(text, 7))):
            with node.cache_of(uid) as cache:
                with cache.writer(str(uid)) as writer:
                    writer.add({"x": x}, key)
                dataset = cache.dataset(str(uid))
                dataset.read(key, "numpy")
                with dataset.rows(2, **NUMPY) as loader:
                    assert len(list(loader)) == 2
                flip_byte_after(node.segments(str(uid))[0], x[0].tobytes())
                with dataset.rows(2, **NUMPY) as loader, cache.writer(str(uid)):
                    with pytest.raises(latentd.DamagedError):
                        list(loader)
                    rings = b"".join(ring_bytes())
                del loader
            assert b"is damaged" in rings
            assert (SECRET.encode() in rings) == (uid == ALICE)


def test_a_dataset_that_cannot_be_opened_is_left_to_the_administrators(node):
    node.kill()
    os.truncate(node.store / "datasets/d/index.mdb", 8192)
    node.start()
    assert json.loads(node.ctl_of(BOB, "ls", "--json").stdout) == []
    assert "only root or the daemon's user" in node.ctl_of(BOB, "rm", "d").stderr
    assert node.ctl_of(SERVICE, "rm", "d").returncode == 0


def test_a_damaged_policy_leaves_the_dataset_to_its_owner(node):
    node.ctl("share", "d", "--read", BOB)
    node.kill()
    index = node.store / "datasets/d/index.mdb"
    grant = bytes([0, BOB & 127 | 128, BOB >> 7 & 127 | 128, BOB >> 14])
    index.write_bytes(index.read_bytes().replace(grant + b"\1", grant + b"\2"))
    node.start()
    assert (right_of(node, BOB), right_of(node, ALICE)) == ("none", "write")
    assert node.ctl_of(ALICE, "share", "d", "--read", BOB).returncode == 0
    assert right_of(node, BOB) == "read"


def test_names_are_looked_up_and_mistakes_change_nothing(daemon, cache, numbers):
    assert cache.share("numbers", read=["root", "@root"], write="everyone")["shared"] == [
        {"kind": "user", "id": 0, "right": "read"},
        {"kind": "group", "id": 0, "right": "read"},
        {"kind": "everyone", "id": None, "right": "write"},
    ]
    before = daemon.ctl("share", "numbers").stdout
    assert "shared with  root (read), @root (read), everyone (write)" in before
    for who, message in {
        "no such": "there is no user 'no such'",
        "@no such": "there is no group 'no such'",
        "": "there is no user ''",
        "99999999999": "too large",
        -1: "must be an integer from 0",
        True: "not with True",
    }.items():
        with pytest.raises(latentd.InvalidError, match=message):
            cache.share("numbers", revoke="everyone", read=[5, who])
    assert "given twice" in daemon.ctl("share", "numbers", "--revoke=1", "--revoke=2").stderr
    assert daemon.ctl("share", "numbers").stdout == before


@pytest.mark.parametrize("exists", [False, True])
def test_an_embedded_store_is_private(exists):
    with open_folder() as folder:
        store = folder / "store"
        if exists:
            run(*setpriv(ALICE), "mkdir", "-m", "755", store)

        def ctl(uid, *arguments):
            program = [folder / "latentctl", "--store", store]
            return run(*setpriv(uid), *program, *arguments, check=False, umask=0)

        try:
            assert ctl(ALICE, "mock", "d").returncode == 0
            with latentd.connect(store=store):
                assert ctl(BOB, "ls").returncode == 1
                assert "may not connect" in ctl(BOB, "mock", "e").stderr
                open_to_others = [
                    path.name
                    for path in [store, *store.rglob("*")]
                    if stat.S_IMODE(path.stat().st_mode) & 0o077
                ]
                assert open_to_others == ["store"] * exists + ["latentd.format"]
                # Nor does a client hand its data to whoever listens in a store's folder.
                store.chmod(0o755)
                (store / "latentd.sock").chmod(0o777)
                assert f"is run by uid {ALICE}" in ctl(BOB, "ls").stderr
        finally:
            stop_embedded(store)


def test_mixtures_statistics_and_cursors_need_the_right_and_cursors_are_each_users_own(node):
    with node.cache_of(ALICE) as alice:
        with alice.writer("live", size_limit=1 << 30) as writer:
            writer.add({SECRET: np.ones((4, 4), "f4")})
            writer.finish()
        alice.share("live", read=[BOB])
        alice.dataset("live").rows(2, follow=True, window=64, cursor="job", **NUMPY).close()
    with node.cache_of(BOB) as bob:
        with bob.writer("own") as writer:
            writer.add({SECRET: np.ones((4, 4), "f4")})
        live = bob.dataset("live")
        mixture = latentd.mix([(bob.dataset("own"), 1), (live, 1)])
        with live.rows(2, follow=True, window=64, cursor="job", **NUMPY) as loader:
            loader.release_cursor()
        cursors = bob.show("live")["cursors"]
        assert [(cursor["name"], cursor["uid"]) for cursor in cursors] == [("job", ALICE)]
        loader = mixture.rows(2, **NUMPY)
        with node.cache_of(ALICE) as alice:
            alice.share("live", revoke=[BOB])
        for attempt in (
            lambda: [list(loader) for _ in range(20)],
            lambda: mixture.rows(2, **NUMPY),
            lambda: mixture.stats(SECRET),
            lambda: live.stats(SECRET),
            lambda: live.rows(2, follow=True, window=64, **NUMPY),
        ):
            with pytest.raises(PermissionError):
                attempt()
