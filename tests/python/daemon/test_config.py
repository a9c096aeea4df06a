"""The configuration file, as `latentd --check` reads it."""

import random
import re

import pytest
from support import PROGRAMS, ROOT, run

PLAIN = "[latentd]\nstore = /data/my store\nmemory = 8G\npage-cache = 0\nuser-connections = 12\n"
MEANT = {"store": "/data/my store", "memory": 8 << 30, "page-cache": 0, "user-connections": 12}


def settings(*flags, **options):
    output = run(PROGRAMS / "latentd", "--check", *flags, **options).stdout
    found = re.findall(r'^(\S+) = (?:"(.*)"$|(\d+))', output, re.M)
    return {key: int(number) if number else text for key, text, number in found}


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "latentd.conf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def as_typed(rng):
    def blank():
        return rng.choice(["", " ", "\t", "   ", "\N{NO-BREAK SPACE}"])

    values = MEANT | {"memory": rng.choice(["8G", "8GiB", "8 gb", "8192m", "8.0G", 8 << 30])}
    lines = rng.choice([[], ["[latentd]"], ["  [ Latentd ]  ; ours"]])
    for key, value in rng.sample(sorted(values.items()), len(values)):
        key = rng.choice([str, str.upper, str.title])(key.replace("-", rng.choice("-_ ")))
        quote, comment = rng.choice(["", "'", '"']), rng.choice(["", " # it's so", "\t; why"])
        lines += rng.choice([[], [""], ["  # memory = 1G"], ["; " + "long " * 3000]])
        lines.append(
            f"{blank()}{key}{blank()}{rng.choice('=:')}{blank()}{quote}{value}{quote}{comment}{blank()}"
        )
    end = rng.choice(["\n", "\r\n", "\r"])
    return rng.choice(["", "\ufeff"]) + end.join(lines) + rng.choice(["", end])


def test_a_file_means_the_same_however_it_is_typed(saved):
    for seed in range(100):
        text = as_typed(random.Random(seed))
        assert settings("--config", saved(text)).items() >= MEANT.items(), repr(text)


@pytest.mark.parametrize(
    ("value", "path"),
    [("/a#1", "/a#1"), ("'/a #1' # c", "/a #1"), ("~/é", "/home/é"), ("/x" * 1000, "/x" * 1000)],
    ids=["hash", "quoted", "home", "long"],
)
def test_paths_stay_whole(saved, value, path):
    assert settings("--config", saved(f"store = {value}"), env={"HOME": "/home"})["store"] == path


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"memroy = 1G", "line 6: 'memroy' is not a setting; there are store, socket, memory"),
        (b"\r\n\r\nthreads = 0", "line 8: threads takes 1 to 1024, not '0'"),
        (b"threads = -1", "line 6: threads takes 1 to 1024, not '-1'"),
        (b"threads =", "line 6: threads takes 1 to 1024, not ''"),
        (b"user-memory = 8", "line 6: user-memory takes 0 or a size of 1M or more"),
        (b"user-memory = 1,5G", "line 6: user-memory takes"),
        (b"Memory = 1G", "line 6: memory is already set on line 3"),
        (b"threads 4\nnope = 1", "line 6: expected `key = value`"),
        (b"[latentd", "line 6: expected `key = value`"),
        (b"[Service]\nthreads = 1", "line 7: 'threads' is in the section 'Service'"),
        (b"socket = here", "line 6: socket takes a path that begins with / or ~/, not 'here'"),
        (b'socket = "/a', "line 6: the value '\"/a' must end with its closing quote"),
        (b"# caf\xe9\nsocket = /caf\xe9", "line 7: 'socket = /caf\\xe9' is not UTF-8"),
        ("threads = 1".encode("utf-16"), "save the file as UTF-8"),
        (b"\x1b[2J = 1", "line 6: '\\x1b[2J' is not a setting"),
        pytest.param(b"socket = " + b"/" * 9000, "line 6: the line has 9009 bytes", id="long"),
        pytest.param(b"\n" * (1 << 20), "larger than 1.0 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_with_its_line(saved, line, message):
    path = saved(PLAIN.encode() + line)
    result = run(PROGRAMS / "latentd", "--check", "--config", path, check=False)
    assert result.returncode == 2
    assert f"the configuration '{path}'" in result.stderr
    assert message in result.stderr


def test_a_file_that_cannot_be_read_is_a_mistake(tmp_path):
    for path, cause in [(tmp_path / "none", "No such file"), (tmp_path, "Is a directory")]:
        result = run(PROGRAMS / "latentd", "--check", "--config", path, check=False)
        assert (result.returncode, cause in result.stderr) == (2, True)


def test_flags_override_the_file_wherever_they_stand(saved, start_daemon):
    config = saved(PLAIN + "threads = 3")
    for flags in [("--memory=1G", "--config", config), ("--config", config, "--memory=1G")]:
        assert settings(*flags).items() >= (MEANT | {"memory": 1 << 30}).items()
    daemon = start_daemon("--config", config)
    status = daemon.report("status")
    assert (status["store"], status["threads"]) == (str(daemon.store), 3)
    assert status["memory"]["budget_bytes"] == 8 << 30


def test_a_personal_service_keeps_to_its_users_folders(tmp_path):
    home = {"HOME": str(tmp_path)}
    assert settings("--personal", env=home)["store"] == f"{tmp_path}/.local/share/latentd"
    assert settings("--personal", env=home | {"XDG_DATA_HOME": "/d"})["store"] == "/d/latentd"
    (tmp_path / ".config/latentd").mkdir(parents=True)
    (tmp_path / ".config/latentd/latentd.conf").write_text(PLAIN)
    assert settings("--personal", env=home).items() >= MEANT.items()


def test_the_sample_and_the_help_name_every_setting(saved):
    sample = (ROOT / "deploy/latentd.conf").read_text()
    keys = set(settings("--config", saved(re.sub(r"^#(?=\w)", "", sample, flags=re.M))))
    assert keys == set(re.findall(r"^#?([a-z-]+) =", sample, re.M))
    in_help = run(PROGRAMS / "latentd", "--help").stdout.partition("\nOptions:")[0]
    assert keys == set(re.findall(r"^  --(\S+)", in_help, re.M))
    for key in keys:
        value = {"store": "/a", "socket": "/b", "threads": 7, "user-connections": 7}.get(
            key, 1 << 30
        )
        assert settings(f"--{key}={value}")[key] == value
