"""Datasets in a bucket or on a shared file system."""

import os


def is_location(name: object) -> bool:
    """A dataset's name has no slash."""
    return isinstance(name, os.PathLike) or (isinstance(name, str) and "/" in name)
