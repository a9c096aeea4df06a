import os
import re
import sys

import numpy as np
import pytest
from support import ROOT, run


@pytest.mark.parametrize("kind", ["bucket", pytest.param("folder", marks=pytest.mark.long)])
def test_empty_nodes_resume_a_killed_run_with_its_batches(kind, request, tmp_path):
    location, environment = tmp_path / "example", os.environ
    if kind == "bucket":
        s3 = request.getfixturevalue("s3")
        location, environment = s3.url("example"), os.environ | s3.environment
    script = ROOT / "examples/train_from_bucket.py"
    output = run(sys.executable, script, location, env=environment).stdout
    encoded = [int(count) for count in re.findall(r"encoded (\d+) sequences", output)]
    assert (len(encoded), sum(encoded)) == (2, 32)
    assert "killed after step 12.\nTwo empty nodes went on with step 11." in output
    assert "26 of their 26 batches" in output
    resumed, whole = np.array(re.findall(r"fell from (\S+) to (\S+)\.", output), float)
    np.testing.assert_allclose(resumed, whole, rtol=1e-3)
    assert whole[1] < 0.9 * whole[0]
