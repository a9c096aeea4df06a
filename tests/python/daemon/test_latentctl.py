import json
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import PROGRAMS, flip_byte_after, latentctl, numbered_sample, write_numbered


def test_status_shows_streams_writers_memory_and_disk(daemon, cache, numbers):
    loader = numbers.rows(10)
    loader.set_epoch(2)
    batches = iter(loader)
    for _ in range(7):
        next(batches)
    with cache.writer("numbers") as writer:
        writer.add(numbered_sample(100))
        writer.flush()
        status, text = daemon.report("status"), daemon.ctl("status").stdout
    (stream,), (written,), (dataset,) = status["streams"], status["writers"], status["datasets"]
    assert [stream[key] for key in ("pid", "dataset", "epoch", "step", "steps")] == [
        os.getpid(),
        "numbers",
        2,
        7,
        100,
    ]
    assert stream["bytes_per_second"] > 0
    assert stream["waited_seconds"] == pytest.approx(loader.stats()["waited_seconds"])
    assert written["bytes"] == 400
    assert [dataset[key] for key in ("samples", "rows", "bytes", "uncommitted")] == [
        100,
        1000,
        40_000,
        1,
    ]
    assert (
        0 < stream["ring_bytes"] < status["memory"]["used_bytes"] < status["memory"]["budget_bytes"]
    )
    assert status["disk"]["used_bytes"] == dataset["disk_bytes"] > 40_000
    assert {"pid": os.getpid(), "uid": os.getuid(), "connections": 3} in status["clients"]
    assert "7/100" in text


def test_watch_repeats(daemon):
    command = [PROGRAMS / "latentctl", "--socket", daemon.socket, "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
        watcher.terminate()
    assert second["uptime_seconds"] > first["uptime_seconds"]


def test_ls_show_verify_and_rm(daemon, numbers):
    assert daemon.ctl("ls").stdout.splitlines()[1].split()[:4] == ["numbers", "1", "100", "1000"]
    shown = daemon.report("show", "numbers")
    assert shown["digest"] == shown["versions"][0]["digest"] == numbers.digest
    assert shown["fields"][1] == {
        "name": "x",
        "dtype": "float32",
        "rank": 2,
        "rows": 1000,
        "bytes": 32_000,
        "min_shape": [10, 8],
        "max_shape": [10, 8],
    }
    assert numbers.digest in daemon.ctl("show", "numbers").stdout
    assert "checked 100 samples, 39.1 KiB: all intact" in daemon.ctl("verify", "numbers").stdout
    assert daemon.report("rm", "numbers") == {"removed": "numbers"}
    assert daemon.report("ls") == []


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["show", "nothing"], 1, "no dataset 'nothing'"),
        (["verify", "nothing"], 1, "no dataset 'nothing'"),
        (["rm", ".."], 1, "cannot name a dataset"),
        (["rm"], 2, "takes the name of one dataset"),
        (["ls", "extra"], 2, "takes no name"),
        (["ls", "--watch"], 2, "only status"),
        (["dance"], 2, "'dance' is not a command"),
        ([], 2, "a command is needed"),
    ],
)
def test_failures_have_exit_codes_and_json(daemon, arguments, code, message):
    result = daemon.ctl(*arguments, "--json")
    assert result.returncode == code
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]


def test_a_missing_daemon_or_store_is_not_made_up(tmp_path):
    assert latentctl("--socket", tmp_path / "nothing", "ls").returncode == 3
    assert latentctl("--store", tmp_path / "typo", "ls").returncode == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    ["status", "ls", "show", "verify", "rm", "compact", "shuffle", "share", "quota", "metrics"],
)
def test_each_command_has_help(command):
    result = latentctl(command, "--help")
    assert (result.returncode, f"\n  {command} " in result.stdout) == (0, True)


def too_wide(text):
    return [line for line in text.splitlines() if len(line) > 80]


def test_help_fits_80_columns():
    general = latentctl("--help").stdout
    commands = re.findall(r"^  ([a-z]+)", general, re.M)
    assert "flops" in commands
    assert too_wide(general + "".join(latentctl(name, "--help").stdout for name in commands)) == []


def test_tables_fit_80_columns_and_lose_nothing(daemon, cache):
    name = "llama-3.1-8b-layer-19-residual-stream"
    with cache.writer(name) as writer:
        for key in "ab":
            writer.add({f"field_{i}": np.full((4, 2), b"m"[0], "u1") for i in range(6)}, key)
    batches = iter(cache.dataset(name).rows(2))
    next(batches)
    status, show = daemon.ctl("status").stdout, daemon.ctl("show", name).stdout
    buckets = daemon.ctl("plan", name, "--loader=samples").stdout.partition("\n\n")[2]
    flip_byte_after(daemon.segments(name)[0], b"mmmm")
    damage = daemon.ctl("verify", name).stdout.rpartition(f"{name}: checked")[0]
    tables = status.partition("\n\n")[2] + daemon.ctl("ls").stdout + show + buckets + damage
    assert too_wide(tables) == []
    assert {"OWNER", "WAITED", "PATH", "RATE", "REPLICA", "DIGEST", "CAUSE"} <= set(tables.split())
    assert "field_5 [4, 2]" in " ".join(buckets.split())
    assert len(re.findall(rf"^{name}  {os.getpid()} ", status, re.M)) > 1


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--batch-size=99", "or give --keep-last"),
        (
            "--loader=samples --batch-size=9",
            "--pad the fields whose lengths differ, or give --keep",
        ),
        ("--loader=packs", "give --max-tokens, the budget"),
        ("--max-tokens=2 --by=max_tokens", "use --max-tokens=4 or more, or --skip-oversize"),
        ("--max-tokens=9 --packs-per-step=9 --by=max_tokens", "--packs-per-step=2 or less"),
        ("--batch-size=1 --global-batch-size=1", "one of --batch-size and --global-batch-size"),
        ("--fields=max_tokens,max_tokens", "--fields names 'max_tokens' twice"),
        ("--patch=1x2x2", "--patch is for fields"),
    ],
)
def test_messages_name_flags_and_leave_users_names_alone(daemon, cache, arguments, advice):
    with cache.writer("d") as writer:
        for length in (3, 4):
            writer.add({"max_tokens": np.zeros((length, 2), "f4")})
    message = daemon.ctl("plan", "d", *arguments.split()).stderr
    assert advice in message
    assert not re.search("[_`]", message.replace("'max_tokens'", ""))


def test_users_text_cannot_drive_the_terminal(daemon, cache):
    hostile = "%s%n\x1b[2J\x9b\u202e\n"
    with cache.writer("%s%n", {hostile: hostile}) as writer:
        writer.add({"%n": list(b"a marker" * 9)}, hostile)
    flip_byte_after(daemon.segments("%s%n")[0], b"a\0\0\0\0\0\0\0 ")
    assert daemon.report("verify", "%s%n")["damaged"][0]["key"] == hostile
    with pytest.raises(OSError, match="damaged"):
        cache.dataset("%s%n")[hostile]
    texts = [
        daemon.ctl(command, "%s%n", *flag).stdout
        for command in ("show", "verify")
        for flag in ([], ["--json"])
    ]
    for text in [*texts, daemon.log.read_text()]:
        assert "%s%n" in text
        assert text.replace("\n", "").isprintable()


def test_ls_agrees_with_show_although_most_datasets_are_closed(daemon, cache):
    rng, names = random.Random(5), [f"d{i:02}" for i in range(48)]
    for name in names:
        write_numbered(cache, name, [0])
    for step in range(1, 41):
        name = rng.choice(names)
        rng.choice(
            [
                lambda name, step: write_numbered(cache, name, [step]),
                lambda name, step: cache.share(name, read=step),
                lambda name, step: (cache.remove(name), write_numbered(cache, name, [step])),
                lambda name, _: daemon.ctl("compact", name),
            ]
        )(name, step)
        listed = cache.status()["datasets"]
        assert [entry["name"] for entry in listed] == names
        for entry in listed if step % 10 == 0 else []:
            assert entry.items() <= cache.show(entry["name"]).items()

    def open_indexes():
        paths = [os.path.realpath(fd) for fd in Path(f"/proc/{daemon.pid}/fd").iterdir()]
        return {Path(path).parent.name for path in paths if path.endswith("index.mdb")}

    for name in names[:32]:
        cache.show(name)
    cache.status()
    assert open_indexes() == set(names[:32])
