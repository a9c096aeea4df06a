"""Tells which tool wrote a folder."""

import os
from collections.abc import Callable
from functools import partial

from latentd._errors import InvalidError
from latentd._transfer.formats import (
    arrow,
    deepspec,
    diffusion_pipe,
    folder,
    kohya,
    llamascopium,
    musubi,
    parquet,
    saev,
    specforge,
    speculators,
    subfolders,
    webdataset,
)
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import OPTIONS, SourceError
from latentd._transfer.source import Source

_MARKS = ("state.json", "metadata.json", "latentd-index.json", "samples.idx")
_UNMARKED = ("subfolders", "webdataset", "files", "parquet")


def _weight(source: Source) -> tuple[int, int]:
    return len(source.files), sum(map(os.path.getsize, filter(os.path.exists, source.files)))


def _formats(keep_masked: bool) -> dict[str, Callable[[Listing], Source | None]]:
    """In the order in which they are tried."""
    return {
        "speculators": speculators.recognise,
        "deepspec": deepspec.recognise,
        "diffusion-pipe": diffusion_pipe.recognise,
        "huggingface": arrow.recognise,
        "saev": saev.recognise,
        "llamascopium": partial(llamascopium.recognise, keep_masked=keep_masked),
        "musubi-tuner": musubi.recognise,
        "specforge": specforge.recognise,
        "kohya": kohya.recognise,
        "subfolders": partial(subfolders.recognise, is_asked_for=True),
        "webdataset": webdataset.recognise,
        "files": folder.recognise,
        "parquet": parquet.recognise,
    }


def _source(listing: Listing, keep_masked: bool, before: str | None) -> Source:
    formats = _formats(keep_masked)
    # A dataset goes on as it began, though a later release may know the tool that wrote the files.
    for name in [before or "", *(name for name in formats if name not in _UNMARKED)]:
        if name in formats and (source := formats[name](listing)):
            return source
    if source := subfolders.recognise(listing):
        return source
    # Nothing marks the rest, so a few files of one among many of another are strays.
    found = list(filter(None, [webdataset.recognise(listing), folder.recognise(listing)]))
    best, tables = max(found, key=_weight, default=None), parquet.recognise(listing)
    if tables and (best is None or (_weight(tables)[1] > _weight(best)[1] and len(best.files) < 4)):
        return tables
    if best:
        return best
    inner = [f.parent for f in listing.files if f.name in _MARKS and f.parent != listing.root]
    # None of these could be read, and the import will say why.
    if not inner and (files := listing.ending(*folder.SUFFIXES)):
        return folder.source_of(listing, files)
    raise SourceError(
        listing.path,
        f"its caches lie deeper; import one, such as {str(inner[0])!r}"
        if inner
        else "it is not an export or the cache of a tool that latentd knows, and "
        f"has no file that ends in {', '.join(folder.SUFFIXES + webdataset.SUFFIXES)} or .parquet",
    )


def _named(listing: Listing, keep_masked: bool, format: str) -> Source:
    if format not in (formats := _formats(keep_masked)):
        raise InvalidError(f"{OPTIONS['format']} is one of {', '.join(formats)}, not {format!r}")
    if (source := formats[format](listing)) is None:
        raise SourceError(listing.path, f"it has nothing in the format {format!r}")
    return source


def recognise(
    listing: Listing, keep_masked: bool, format: str | None, before: str | None
) -> Source:
    """`before` is the format of the earlier imports into the same dataset."""
    source = (
        _named(listing, keep_masked, format) if format else _source(listing, keep_masked, before)
    )
    listing.leave_out_all_but([*source.files, *source.other_files])
    return source
