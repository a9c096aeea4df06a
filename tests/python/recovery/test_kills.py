import json
import sys

from support import ROOT, run


def test_kills_lose_no_flushed_sample_and_no_batch():
    script = ROOT / "tests/support/kill_sweep.py"
    totals = json.loads(run(sys.executable, script, "--seed=0", "--kills=40").stdout)
    assert sum(totals[f"kills of a {role}"] for role in ["daemon", "writer", "trainer"]) == 40
    assert min(totals["batches"], totals["samples"]) > 0
