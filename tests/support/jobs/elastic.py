"""elastic.py OUTPUT NAME fills and loads. The node called "doomed" then dies with its agent."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist
from job import epoch_of

import latentd

folder, name = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
size = 12 if (folder / "replaced").exists() else 8
dataset = latentd.connect().fill(
    "d", range(size), lambda keys: [{"id": np.array(keys)}], progress=False, timeout=30
)
results = {
    "restarts": os.environ["TORCHELASTIC_RESTART_COUNT"],
    "batches": epoch_of(dataset.rows(2, timeout=30)),
}
(folder / f"{name}-{size}.json").write_text(json.dumps(results))
dist.barrier()
if name == "doomed":
    (folder / "replaced").touch()
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(1)
dist.barrier()
dist.destroy_process_group()
