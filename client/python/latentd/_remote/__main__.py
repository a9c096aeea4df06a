"""What latentctl runs for a location. It prints one line of JSON, which latentctl then shows."""

import argparse
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import latentd
from latentd import _encoding, _errors
from latentd._cache import _remote
from latentd._command import complain
from latentd._remote import GRACE_SECONDS
from latentd._remote.storage import Storage


def _connect(options: argparse.Namespace) -> latentd.Cache:
    return latentd.connect(options.socket, store=options.store)


def _keys(cache: latentd.Cache, source: str, text: str) -> list[Any]:
    keys: list[Any] = text.split(",")
    if cache.show(source)["key_kind"] != "integer":
        return keys
    try:
        return [int(key) for key in keys]
    except ValueError:
        raise latentd.InvalidError(f"{source!r} has integer keys, not {text!r}") from None


def _copy(cache: latentd.Cache, options: argparse.Namespace) -> dict[str, Any]:
    report: dict[str, Any] = _remote("copying").copy(
        cache,
        options.first,
        options.second,
        fields=options.fields and options.fields.split(","),
        keys=options.keys and _keys(cache, options.first, options.keys),
        encoding=options.encoding and _encoding.parse_flag(options.encoding),
        dry_run=options.dry_run,
        layout=options.layout,
        progress=sys.stderr.isatty() or not options.json,
    )
    if options.dry_run:
        return report
    return report | {"digest": cache.dataset(report["name"], report["version"]).digest}


def _without_daemon(options: argparse.Namespace) -> Any:
    managing, storage = _remote("managing"), Storage(options.first)
    if options.command == "ls":
        return managing.listing(storage, None)
    if options.command == "gc":
        return managing.gc(storage, options.grace or GRACE_SECONDS)
    if options.command == "verify":
        return managing.verify(storage, options.repair, options.drop_unreadable)
    with ExitStack() as closing:
        cache = None
        with suppress(latentd.UnavailableError):
            cache = closing.enter_context(_connect(options))
        managing.remove(cache, storage, options.force)
    return {"removed": storage.location}


@contextmanager
def _report(options: argparse.Namespace) -> Iterator[Any]:
    if options.command in ("ls", "gc", "verify", "rm"):
        yield _without_daemon(options)
        return
    with _connect(options) as cache:
        if options.command == "copy":
            yield _copy(cache, options)
        elif options.command == "show":
            yield cache.show(options.first)
        elif options.command == "release":
            cache.release_cursor(options.first, options.second)
            yield {"name": options.first, "released": options.second}
        else:
            yield cache.dataset(options.first)._local_name


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m latentd._remote", description=__doc__, allow_abbrev=False
    )
    for name in ("socket", "store", "fields", "keys", "layout", "encoding"):
        parser.add_argument(f"--{name}")
    for name in ("json", "force", "repair", "drop-unreadable", "dry-run"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--grace", type=float)
    parser.add_argument("command")
    parser.add_argument("first")
    parser.add_argument("second", nargs="?")
    options, _ = parser.parse_known_args()
    warnings.showwarning = complain
    try:
        with _report(options) as report:
            print(json.dumps({"report": report}), flush=True)
            # A loader of latentctl needs our fetcher until it closes this pipe.
            sys.stdin.read()
    except latentd.Error as error:
        status = next((code for code, kind in _errors.BY_STATUS.items() if kind is type(error)), 7)
        message = str(error).encode(errors="backslashreplace").decode().replace("\0", " ")
        print(json.dumps({"error": message, "status": status}))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
