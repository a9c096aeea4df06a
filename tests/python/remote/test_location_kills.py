import json
import sys

import pytest
from s3 import obstacle
from support import ROOT, run


@pytest.mark.skipif(bool(obstacle()), reason=str(obstacle()))
def test_kills_lose_no_published_sample_and_no_batch():
    script = ROOT / "tests/support/location_sweep.py"
    totals = json.loads(run(sys.executable, script, "--seed=0", "--kills=20").stdout)
    kills = [totals[f"kills of a {role}"] for role in ["writer", "fetcher", "daemon", "trainer"]]
    assert kills == [8, 4, 4, 4]
    assert min(totals["batches"], totals["samples"], totals["committed calls"]) > 0
