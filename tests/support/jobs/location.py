"""Two ranks on two nodes open locations, which change between their opens."""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from job import attempt, epoch_of, write_results
from numbered_location import Location

import latentd

# A fork imports PyTorch once, where torchrun would three times.
folder, rank = Path(sys.argv[1]), int(os.fork() == 0)
os.environ["RANK"] = str(rank)
dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), 2, rank)
cache = latentd.connect(sys.argv[2 + rank])
warnings.simplefilter("ignore", latentd.DataWarning)

if rank == 0:
    growing = Location(folder / "growing").publish(range(8))
    limited = Location(folder / "limited", size_limit=1 << 20)
    limited.publish(range(4)).publish(range(4, 8), finish=True)
    dataset = growing.open(cache)
    growing.publish(range(8, 12))
dist.barrier()
if rank == 1:
    dataset = cache.dataset(folder / "growing")

results = {
    "opened": dataset.version,
    "rows": epoch_of(dataset.rows(8)),
    "mixture": epoch_of(latentd.mix([(dataset, 1)]).rows(8)),
    "pinned": attempt(lambda: cache.dataset(folder / "growing", 1 + rank).rows(8)),
}

followed = cache.dataset(folder / "limited")
if rank == 0:
    # The drop comes after this rank has chosen its first sample, and before the other does.
    choose = followed._follower

    def choose_then_drop(request):
        follower = choose(request)
        if not limited.manifest.dropped:
            limited.drop(1)
            dist.barrier()
        return follower

    followed._follower = choose_then_drop
else:
    dist.barrier()
results["followed"] = epoch_of(followed.rows(8, follow=True, window=1 << 14, cursor="job"))
results["cursors"] = [cursor["name"] for cursor in cache.show(folder / "limited")["cursors"]]
write_results(folder, results)
dist.barrier()
dist.destroy_process_group()
