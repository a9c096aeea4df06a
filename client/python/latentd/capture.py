"""Runs a model over text, conversations or images, and stores its activations.

This is `latentctl capture`. For several GPUs, give `torchrun -m latentd.capture` its arguments.
"""

import argparse
import os
import re
import sys
from decimal import Decimal

import latentd
from latentd import _command, _encoding

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


def _count(text: str) -> int:
    if not (parts := re.fullmatch(r"([0-9_]+\.?[0-9]*(?:e[0-9]{1,2})?)([kmbgt]?)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 50000, 100M or 2B")
    power = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}[parts[2]]
    return int(Decimal(parts[1]).scaleb(power))


def _layers(text: str) -> list[int | str]:
    names = [name.strip() for name in text.split(",")]
    return [int(name) if re.fullmatch(r"-?[0-9]+", name) else name for name in names]


def _hooks(text: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    return {(field or module).strip(): module.strip() for field, _, module in pairs}


def _dtype(text: str) -> str:
    return _DTYPES.get(text.lower(), text.lower())


def _run(cache: latentd.Cache, options: argparse.Namespace) -> _command.Result:
    own = ("socket", "store", "json", "model", "data", "name")
    given = {name: value for name, value in vars(options).items() if name not in own}
    dataset = cache.capture(
        options.name,
        options.model,
        options.data,
        progress=sys.stderr.isatty() or not options.json,
        **{name: value for name, value in given.items() if value is not None},
    )
    return f"Captured {options.name!r}", _command.report_of(dataset, options.name)


def main() -> int:
    parser = _command.parser("latentctl capture", __doc__)
    add = parser.add_argument
    add("model", help="its name on Hugging Face, or its folder")
    add("data", help="a file, a folder, or hf:NAME for a dataset on Hugging Face")
    add("name", help="the dataset or location to write")
    add("--layers", type=_layers, help="blocks from 0, and `last`, as in 6,9,last")
    add("--hooks", type=_hooks, help="as in mlp=h.6.mlp,before=h.6.mlp:input")
    add("--context", type=_count, help="the most tokens in a sample")
    add("--tokens", type=_count, help="stop after so many, such as 100M")
    add("--batch-tokens", type=_count, help="the most in a forward pass")
    add("--column", help="the column that has the data")
    add("--concatenate", action="store_const", const=True, help="join texts into full contexts")
    add("--documents", dest="concatenate", action="store_const", const=False, help="or do not")
    add("--skip-failed", dest="on_error", action="store_const", const="skip")
    add("--revision", help="the model's branch, tag or commit")
    add("--dtype", type=_dtype, help="what the model runs in")
    add("--stored-dtype", type=_dtype, help="what its activations are stored as")
    add("--device")
    add("--encoding", type=_encoding.parse_flag, help="int8, int6 or int4")
    add("--layout", help="for a new location: rows or samples")
    options = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return _command.run(options, _run)

    import torch.distributed as distributed

    distributed.init_process_group("gloo")
    try:
        return _command.run(options, _run, quiet=distributed.get_rank() > 0)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
