"""Fails if a C file includes a folder above its own, or if modules include each other in a cycle.

A module is a .c file with its .h. Within a list, each folder may include only those before it.
An argument names another tree to check.
"""

import graphlib
import re
import sys
from pathlib import Path

DAEMON = """base plan kernels segment index dataset log write remote snapshot catalog select cache
    stream stream/rows stream/samples stream/follow tasks session reports requests server"""
LIBRARY = [f"client/lib/{name}" for name in ("core", "dataset", "write", "stream", "gpu")]
LAYERS = [
    ["proto", *(f"daemon/{name}" for name in DAEMON.split())],
    ["proto", *LIBRARY, "client/cli"],
    ["proto", *LIBRARY, "client/python"],
    ["client/include"],
]


def includes(root):
    tops = ("proto", "daemon", "client")
    for path in sorted(p for top in tops for p in root.glob(f"{top}/**/*.[ch]")):
        for target in re.findall(r'^#include "(.*/.*)"', path.read_text(), re.M):
            yield path.relative_to(root), Path(target)


def problems(root):
    graph = {}
    for path, target in includes(root):
        own, other = str(path.parent), str(target.parent)
        if not any(own in order and other in order[: order.index(own) + 1] for order in LAYERS):
            yield f"{path} may not include {target}; see LAYERS in {Path(__file__).name}"
        if path.with_suffix("") != target.with_suffix(""):
            graph.setdefault(path.with_suffix(""), set()).add(target.with_suffix(""))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "these modules include each other: " + " <- ".join(map(str, error.args[1]))


if __name__ == "__main__":
    tree = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(problems(tree)) or None)
