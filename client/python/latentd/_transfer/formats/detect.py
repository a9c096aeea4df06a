"""Tells which tool wrote a folder."""

import os

from latentd._transfer.formats import arrow, folder, llamascopium, musubi, saev, webdataset
from latentd._transfer.listing import Listing
from latentd._transfer.reporting import SourceError
from latentd._transfer.source import Source

_MARKS = ("state.json", "metadata.json", "latentd-index.json")


def _weight(source: Source) -> tuple[int, int]:
    return len(source.files), sum(map(os.path.getsize, filter(os.path.exists, source.files)))


def _source(listing: Listing, keep_masked: bool) -> Source:
    if source := (
        arrow.recognise(listing)
        or saev.recognise(listing)
        or llamascopium.recognise(listing, keep_masked)
        or musubi.recognise(listing)
    ):
        return source
    # Nothing marks these two, so a few files of one among many of the other are strays.
    found = list(filter(None, [webdataset.recognise(listing), folder.recognise(listing)]))
    if found:
        return max(found, key=_weight)
    inner = [f.parent for f in listing.files if f.name in _MARKS and f.parent != listing.root]
    # None of these could be read, and the import will say why.
    if not inner and (files := listing.ending(*folder.SUFFIXES)):
        return folder.source_of(listing, files)
    raise SourceError(
        listing.path,
        f"its caches lie deeper; import one, such as {str(inner[0])!r}"
        if inner
        else "it is not an export or a cache of llamascopium, SAELens, Hugging Face or saev, and "
        f"has no file that ends in {', '.join(folder.SUFFIXES + webdataset.SUFFIXES)}",
    )


def recognise(listing: Listing, keep_masked: bool) -> Source:
    source = _source(listing, keep_masked)
    listing.leave_out_all_but([*source.files, *source.other_files])
    return source
