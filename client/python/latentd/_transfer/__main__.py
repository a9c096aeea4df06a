"""What `latentctl import` and `latentctl export` become."""

import argparse
import sys

import latentd
from latentd import _command, _encoding
from latentd._transfer import export, import_path
from latentd._transfer.reporting import OPTIONS, LeftOut


def _renames(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",")]
    return {old.strip(): (new if sign else old).strip() for old, sign, new in pairs}


def _run(cache: latentd.Cache, options: argparse.Namespace) -> _command.Result:
    progress = sys.stderr.isatty() or not options.json
    if options.command == "import":
        path, name = options.first, options.second
        dataset = import_path(
            cache,
            path,
            name,
            format=options.format,
            fields=options.fields,
            squeeze=options.squeeze_fields or options.squeeze,
            keep_masked=options.keep_masked,
            encoding=options.encoding,
            progress=progress,
            layout=options.layout,
            left_out=(left_out := LeftOut()),
        )
        report = _command.report_of(dataset, name)
        report["left_out"] = [{"what": what} | entry for what, entry in left_out.report.items()]
        return f"Imported {path!r} as {name!r}", report
    name, folder = options.first, options.second
    index = export(cache, name, folder, decode=options.decode, progress=progress)
    report = {entry: index[entry] for entry in ("name", "version", "digest", "samples", "fields")}
    return f"Exported {name!r} to {folder!r}", report


def main() -> int:
    parser = _command.parser("python -m latentd._transfer", __doc__)
    parser.add_argument("--format")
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
    OPTIONS.update(format="--format")
    return _command.run(options, _run)


if __name__ == "__main__":
    sys.exit(main())
