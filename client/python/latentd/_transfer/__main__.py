"""What `latentctl import` and `latentctl export` become."""

import argparse
import json
import signal
import sys
import warnings
from typing import Any

import latentd
from latentd import _encoding
from latentd._transfer import export, import_path
from latentd._transfer.reporting import OPTIONS, LeftOut

_FAILED, _NO_DAEMON = 1, 3


def _escaped(text: object) -> str:
    """File names and libraries' messages must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def complain(message: object, *details: object, **more: object) -> None:
    print(f"latentctl: {_escaped(message)}", file=sys.stderr)


def _renames(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    return {old.strip(): (new if sign else old).strip() for old, sign, new in pairs}


def _run(cache: latentd.Cache, options: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    progress = sys.stderr.isatty() or not options.json
    if options.command == "import":
        path, name = options.first, options.second
        dataset = import_path(
            cache,
            path,
            name,
            fields=options.fields,
            squeeze=options.squeeze_fields or options.squeeze,
            keep_masked=options.keep_masked,
            encoding=options.encoding,
            progress=progress,
            layout=options.layout,
            left_out=(left_out := LeftOut()),
        )
        report = {"name": name, "version": dataset.version, "digest": dataset.digest}
        report |= {"samples": len(dataset), "fields": dataset.fields}
        report["left_out"] = [{"what": what} | entry for what, entry in left_out.report.items()]
        return f"Imported {path!r} as {name!r}", report
    name, folder = options.first, options.second
    index = export(cache, name, folder, decode=options.decode, progress=progress)
    report = {entry: index[entry] for entry in ("name", "version", "digest", "samples", "fields")}
    return f"Exported {name!r} to {folder!r}", report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m latentd._transfer", description=__doc__)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--socket")
    place.add_argument("--store")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--fields", type=_renames)
    parser.add_argument("--layout")
    parser.add_argument("--encoding", type=_encoding.parse_flag)
    parser.add_argument("--decode", action="store_true")
    parser.add_argument("--squeeze", action="store_true")
    parser.add_argument("--squeeze-fields", type=lambda text: [n.strip() for n in text.split(",")])
    parser.add_argument("--keep-masked", action="store_true")
    parser.add_argument("command", choices=["import", "export"])
    parser.add_argument("first", metavar="PATH|NAME")
    parser.add_argument("second", metavar="NAME|DIR")
    options = parser.parse_args()
    OPTIONS.update(fields="--fields", squeeze="--squeeze-fields", keep_masked="--keep-masked")
    warnings.showwarning = complain
    try:
        with latentd.connect(options.socket, store=options.store) as cache:
            what, report = _run(cache, options)
    except latentd.Error as error:
        if options.json:
            print(json.dumps({"error": _escaped(error)}))
        complain(error)
        absent = isinstance(error, latentd.UnavailableError | latentd.TimedOutError)
        return _NO_DAEMON if absent else _FAILED
    except KeyboardInterrupt:
        complain("interrupted; run the same command again to finish")
        return 128 + signal.SIGINT
    summary = "version {version}, {samples} samples, digest {digest}".format_map(report)
    print(json.dumps(report) if options.json else _escaped(f"{what}: {summary}"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
