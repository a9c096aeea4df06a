"""What the programs that latentctl runs have in common: flags, output and exit codes."""

import argparse
import json
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

import latentd

_FAILED, _NO_DAEMON = 1, 3

Result = tuple[str, dict[str, Any]]
"""What was done, and a report with `version`, `samples` and `digest`."""


def escaped(text: object) -> str:
    """File names and libraries' messages must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def complain(message: object, *details: object, **more: object) -> None:
    print(f"latentctl: {escaped(message)}", file=sys.stderr)


def parser(program: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog=program, description=description)
    place = made.add_mutually_exclusive_group()
    place.add_argument("--socket", help="the daemon's socket")
    place.add_argument("--store", help="the daemon of this store, which is started if need be")
    made.add_argument("--json", action="store_true", help="print one line of JSON")
    return made


def report_of(dataset: latentd.Dataset, name: str) -> dict[str, Any]:
    report = {"name": name, "version": dataset.version, "digest": dataset.digest}
    return report | {"samples": len(dataset), "fields": dataset.fields}


def run(
    options: argparse.Namespace,
    command: Callable[[latentd.Cache, argparse.Namespace], Result],
    *,
    quiet: bool = False,
) -> int:
    warnings.showwarning = complain
    try:
        with latentd.connect(options.socket, store=options.store) as cache:
            what, report = command(cache, options)
    except latentd.Error as error:
        if options.json:
            print(json.dumps({"error": escaped(error)}))
        complain(error)
        absent = isinstance(error, latentd.UnavailableError | latentd.TimedOutError)
        return _NO_DAEMON if absent else _FAILED
    except KeyboardInterrupt:
        complain("interrupted; run the same command again to finish")
        return 128 + signal.SIGINT
    summary = "version {version}, {samples} samples, digest {digest}".format_map(report)
    if not quiet:
        print(json.dumps(report) if options.json else escaped(f"{what}: {summary}"))
    return 0
