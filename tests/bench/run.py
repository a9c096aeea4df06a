"""Measures latentd beside its peers and the machine's limits, and prints Markdown tables."""

import argparse
import platform
import re
import sys
import tempfile
from pathlib import Path

import bench_cold
import bench_fill
import bench_follow
import bench_gpu
import bench_import
import bench_joins
import bench_mixing
import bench_packs
import bench_ranks
import bench_rows
import bench_samples
import bench_scale
import bench_write
import cold
import torch
from harness import CORES, PROGRAMS, Data, daemon

QUICK = {"only": ["rows", "samples", "cold"], "no_peers": True, "limit": 1}
ROW_PARTS = ["rows", "write", "ranks", "threads", "memory", "gpu"]
PARTS = [*ROW_PARTS, "samples", "packs", "fill", "import", "follow", "cold", "mixing", "scale"]
PARTS += ["remote", "encodings", "joins", "capture"]
ENCODINGS = ["loss", "speed", "bucket", "autoencoder"]
REMOTE = ["rates", "peers", "mixing", "fetches", "window", "first", "cache", "faults", "copy"]
REMOTE += ["opening"]


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the headline ratios, in five minutes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--widths", nargs="+", type=int, default=[768, 4096], help="values in a row"
    )
    parser.add_argument(
        "--size", type=float, default=1.6, help="GB of data; `memory` writes ten times this"
    )
    parser.add_argument(
        "--remote", nargs="+", choices=REMOTE, default=REMOTE, help="what `remote` measures"
    )
    parser.add_argument(
        "--encodings", nargs="+", choices=ENCODINGS, default=ENCODINGS, help="likewise"
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out the slow peers")
    parser.add_argument(
        "--folder", default=PROGRAMS.parent, help="where the data goes, on a local disk"
    )
    parser.add_argument(
        "--limit", type=float, default=2, help="GiB of memory for `cold`; `scale` has half"
    )
    parser.add_argument(
        "--plot", type=Path, default=PROGRAMS.parent / "cold.svg", help="where `cold` draws"
    )
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    options = parser.parse_args()

    if "gpu" in options.only and not torch.cuda.is_available():
        print("There is no GPU, so its measurements are skipped.")
        options.only = [part for part in options.only if part != "gpu"]

    if {"cold", "scale"} & set(options.only) and (reason := cold.obstacle()):
        print(f"Memory cannot be limited, so the cold measurements are skipped: {reason}")
        options.only = [part for part in options.only if part not in ("cold", "scale")]

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{model[1] if model else platform.machine()}, {CORES} cores, Linux {platform.release()}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for width in options.widths if set(ROW_PARTS) & set(options.only) else ():
            data = Data.make(Path(folder), width, int(options.size * 1e9))
            with daemon(data.folder / "store") as cache:
                if "rows" in options.only:
                    bench_rows.run(cache, data, not options.no_peers)
                if "write" in options.only:
                    bench_write.run(cache, data)
                if "ranks" in options.only:
                    bench_ranks.run(cache, data, not options.no_peers)
                if "gpu" in options.only:
                    bench_gpu.run(cache, data, not options.no_peers)
            if "threads" in options.only:
                bench_rows.run_threads(data)
            if "memory" in options.only and width == min(options.widths):
                bench_write.run_memory(data)
            data.path.unlink()
        with daemon(Path(folder) / "store") as cache:
            if "samples" in options.only:
                bench_samples.run(
                    cache, Path(folder), int(options.size * 1e9), not options.no_peers
                )
            if "packs" in options.only:
                bench_packs.run(cache, Path(folder))
            if "fill" in options.only:
                bench_fill.run(cache, Path(folder))
            if "import" in options.only:
                bench_import.run(cache, Path(folder), int(options.size * 1e9))
            if "follow" in options.only:
                bench_follow.run(cache, Path(folder), int(options.size * 1e9))
            if "mixing" in options.only:
                bench_mixing.run(cache, Path(folder), not options.no_peers)
        limit = int(options.limit * 2**30)
        if "cold" in options.only:
            bench_cold.run(
                Path(folder),
                limit,
                options.widths,
                not options.no_peers,
                options.plot,
                options.quick,
            )
        if "scale" in options.only:
            bench_scale.run(Path(folder), limit)
        if "joins" in options.only:
            bench_joins.run(Path(folder), int(options.size * 1e9), limit)
        # The GPU bundle has neither the S3 server nor the packages that the next three need.
        sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
        if "capture" in options.only:
            import bench_capture

            bench_capture.run(Path(folder), int(options.size * 1e9), limit, not options.no_peers)
        if "encodings" in options.only:
            import bench_encodings

            bench_encodings.run(Path(folder), int(options.size * 1e9), options.encodings)
        if "remote" in options.only:
            import bench_remote

            size = int(options.size * 1e9)
            bench_remote.run(Path(folder), size, not options.no_peers, options.remote)
    if "ranks" in options.only:
        bench_ranks.run_plan()


if __name__ == "__main__":
    main()
