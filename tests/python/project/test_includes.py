"""tests/check_includes.py, on small trees."""

import sys

import pytest
from support import ROOT, run


def check(root, includes):
    for name, target in includes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'#include "{target}"\n')
    return run(sys.executable, ROOT / "tests/check_includes.py", root, check=False)


def test_includes_may_point_down_and_sideways(tmp_path):
    includes = {
        "client/cli/a.c": "client/lib/core/b.h",
        "client/lib/core/b.c": "client/lib/core/c.h",
        "daemon/cache/d.c": "proto/e.h",
    }
    assert check(tmp_path, includes).returncode == 0


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("client/lib/stream/a.c", "client/lib/gpu/b.h"),
        ("daemon/plan/a.h", "daemon/cache/b.h"),
        ("client/cli/a.c", "daemon/base/b.h"),
        ("client/include/a.h", "proto/b.h"),
    ],
)
def test_an_upward_include_fails(tmp_path, name, target):
    result = check(tmp_path, {name: target})
    assert result.returncode == 1
    assert f"{name} may not include {target}" in result.stderr


def test_a_cycle_fails(tmp_path):
    includes = {"client/cli/a.c": "client/cli/b.h", "client/cli/b.c": "client/cli/a.h"}
    result = check(tmp_path, includes)
    assert result.returncode == 1
    assert "include each other: client/cli/a <- client/cli/b <- client/cli/a" in result.stderr
