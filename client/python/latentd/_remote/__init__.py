"""Datasets in a bucket or on a shared file system."""

import os

GRACE_SECONDS = 7 * 86_400.0
"""For how long `gc` takes an unpublished part for an upload in progress."""
STAGING = "latentd-staging:"
"""Starts the names of the stored datasets in which writers of locations keep their work."""


def is_location(name: object) -> bool:
    """A dataset's name has no slash."""
    return isinstance(name, os.PathLike) or (isinstance(name, str) and "/" in name)
