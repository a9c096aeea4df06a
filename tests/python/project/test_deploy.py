"""The units, manual pages and completion in deploy/. tests/system/run_vm.sh tries the packages."""

import os
import re
import shlex
import sys

import pytest
from support import PROGRAMS, ROOT, run, write_numbered

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize(("folder", "scope"), [(".", "--system"), ("user", "--user")])
def test_systemd_accepts_the_units_and_the_daemon_their_flags(tmp_path, folder, scope):
    units = [tmp_path / "latentd.service", tmp_path / "latentd.socket"]
    for unit in units:
        text = (DEPLOY / folder / unit.name).read_text()
        unit.write_text(text.replace("ExecStart=latentd", f"ExecStart={PROGRAMS}/latentd"))
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    result = run("systemd-analyze", scope, "verify", "--man=no", *units, env=variables)
    # An unknown key is only a warning.
    assert "latentd" not in result.stdout + result.stderr
    command = re.search("^ExecStart=(.*)", units[0].read_text(), re.M)[1]
    run(*command.replace("/etc/latentd", str(DEPLOY)).split(), "--check", env=variables)


def test_the_service_is_hardened():
    output = run("systemd-analyze", "security", "--offline=true", DEPLOY / "latentd.service").stdout
    assert float(re.search(r"exposure level for latentd.service: ([\d.]+)", output)[1]) <= 2.0


def test_the_system_socket_is_the_one_that_clients_try():
    path = re.search("^ListenStream=(.*)", (DEPLOY / "latentd.socket").read_text(), re.M)[1]
    assert f"else {path}\n" in run(PROGRAMS / "latentctl", "--help").stdout


def help_of(program, *command):
    return run(PROGRAMS / program, *command, "--help").stdout


def commands():
    return re.findall(r"^  ([a-z]+)", help_of("latentctl"), re.M)


def flags_of(program, *command):
    return re.findall(r"^  (--\S+)", help_of(program, *command), re.M)


def test_the_manual_pages_have_every_command_flag_and_key(tmp_path):
    def page(program, name):
        template = DEPLOY / f"man/{name}.in"
        run(sys.executable, DEPLOY / "man/make.py", PROGRAMS / program, template, tmp_path / name)
        result = run("groff", "-man", "-ww", "-Tascii", "-rLL=500n", "-P-cbou", tmp_path / name)
        assert result.stderr == ""
        return " ".join(result.stdout.split())

    pages = {"latentd": page("latentd", "latentd.8"), "latentctl": page("latentctl", "latentctl.1")}
    for program, *command in [["latentd"], *(["latentctl", name] for name in commands())]:
        for entry in re.findall(r"^  (\S.*(?:\n {8,}.*)*)", help_of(program, *command), re.M):
            assert " ".join(entry.split()) in pages[program]
    assert "user-memory = SIZE How much of the budget" in page("latentd", "latentd.conf.5")


def complete(program, *words):
    words = [str(word) for word in [PROGRAMS / program, *words]]
    script = f"""
        source {shlex.quote(str(DEPLOY / "completion.bash"))}
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _latentd "$1" "${{@: -1}}" "${{@: -2:1}}"
        for word in "${{COMPREPLY[@]}}"; do echo "$word"; done"""
    return run("bash", "-c", script, "bash", *words).stdout.splitlines()


def test_completion_offers_commands_flags_and_datasets(daemon, cache):
    assert complete("latentd", "--user") == ["--user-memory", "--user-connections"]
    assert complete("latentd", "--config", "") == []
    assert complete("latentctl", "--json", "") == commands()
    assert complete("latentctl", "sta") == ["status"]
    for command in commands():
        assert complete("latentctl", command, "--") == flags_of("latentctl", command)
    for name in ["acts", "a b$(c)", "other"]:
        write_numbered(cache, name, [0])
    offered = complete("latentctl", "--socket", daemon.socket, "verify", "a")
    assert sorted(offered) == [r"a\ b\$\(c\)", "acts"]
