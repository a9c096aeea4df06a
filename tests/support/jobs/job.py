"""What the torchrun jobs share. Each rank writes what it saw to <output>/<rank>.json."""

import json
import os
from pathlib import Path

import latentd


def attempt(function):
    """What `function` gives, or the error that it raises."""
    try:
        return function()
    except latentd.Error as error:
        return f"{type(error).__name__}: {error}"


def epoch_of(loader):
    return [batch["id"][: batch.valid].tolist() for batch in loader]


def write_results(folder, results):
    (Path(folder) / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
