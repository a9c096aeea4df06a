"""Loads a model, finds the modules to hook, and runs it as far as the last of them."""

from __future__ import annotations

import difflib
import hashlib
import inspect
import os
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from latentd._errors import InvalidError, NotFoundError
from latentd._ffi import _arguments
from latentd._loader._delivery import target_of
from latentd._tensors import _cuda, _dtypes
from latentd._transfer.reporting import need

_VALUES_HASHED = 1024


class _Done(Exception):
    """Ends a forward pass."""


def torch_dtype(option: str, dtype: Any) -> Any:
    if dtype is None:
        return None
    if (name := _dtypes.NAMES[_dtypes.code_of(dtype, option)]) not in (
        "float16",
        "bfloat16",
        "float32",
    ):
        raise InvalidError(f"{option} must be float16, bfloat16 or float32, not {name}")
    return getattr(torch, name)


def _first_tensor(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return next((found for found in map(_first_tensor, items) if found is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def _hash_of_weights(module: torch.nn.Module) -> str:
    """Of values that lie evenly over each weight, which any training changes."""
    digest = hashlib.sha256()
    for weight in module.parameters():
        values = weight.detach().flatten()
        some = values[:: max(1, len(values) // _VALUES_HASHED)]
        digest.update(some.float().cpu().numpy().tobytes())
    return f"weights {digest.hexdigest()[:16]}"


class Model:
    def __init__(self, given: Any, revision: str | None, dtype: Any, device: Any) -> None:
        self._revision, dtype = revision, torch_dtype("dtype", dtype)
        self._own = not isinstance(given, torch.nn.Module)
        if self._own and not isinstance(given, str | os.PathLike):
            raise InvalidError(
                f"model is a name, a folder or a torch.nn.Module, not {reprlib.repr(given)}"
            )
        if not self._own and (revision, dtype, device) != (None, None, None):
            raise InvalidError(
                "revision, dtype and device are for a model that is loaded by name; a module runs "
                "as it is, and `stored_dtype` casts its activations"
            )
        self.source = os.fspath(given) if self._own else getattr(given, "name_or_path", "")
        self.module: Any = self._load(dtype, device) if self._own else given
        self.config: Any = getattr(self.module, "config", None)
        self._is_transformers = hasattr(self.module, "base_model_prefix")
        weight = next(
            (p for p in self.module.parameters() if p.is_floating_point()), torch.empty(0)
        )
        self.device, self.dtype = weight.device, weight.dtype
        self._hooks: dict[str, tuple[str, bool]] = {}
        """For each field, its module's name, and whether it is the input."""

    def load(self, kind: str, **options: Any) -> Any:
        """The model itself, or its tokenizer or image processor."""
        library = need("transformers", "capture")
        if not self.source:
            raise InvalidError("this module has no name to find its `preprocessor` by; pass one")
        try:
            return getattr(library, kind).from_pretrained(
                os.path.expanduser(self.source), revision=self._revision, **options
            )
        except (OSError, ValueError) as error:
            raise NotFoundError(f"{kind} cannot load {self.source!r}: {error}") from error

    def _load(self, dtype: Any, device: Any) -> Any:
        target = target_of(
            torch, device if device is not None else "cuda" if torch.cuda.is_available() else "cpu"
        )
        if target.type == "cuda":
            target = _cuda.Device(target).target
        version = tuple(map(int, need("transformers", "capture").__version__.split(".")[:2]))
        option = "dtype" if version >= (4, 56) else "torch_dtype"
        return self.load("AutoModel", **{option: dtype or "auto"}).to(target)

    def choose_tower(self, for_images: bool) -> None:
        """Of a model with several, as CLIP and T5 are."""
        if getattr(self.config, "is_encoder_decoder", False):
            self.module = self.module.get_encoder()
        elif self._own:
            self.module = getattr(
                self.module, "vision_model" if for_images else "text_model", self.module
            )
        self.config = getattr(self.module, "config", None)

    @property
    def is_causal(self) -> bool:
        return any(
            getattr(each, "is_causal", False) is True for each in self.module.modules()
        ) or any(
            name.endswith(("ForCausalLM", "LMHeadModel"))
            for name in getattr(self.config, "architectures", None) or ()
        )

    @property
    def vocabulary(self) -> int | None:
        return getattr(self.config, "vocab_size", None)

    def accepts(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    def fingerprint(self) -> dict[str, Any]:
        is_folder = os.path.isdir(os.path.expanduser(self.source))
        commit = getattr(self.config, "_commit_hash", None) if self._own and not is_folder else None
        name = os.path.basename(os.path.abspath(self.source)) if is_folder else self.source
        return {
            "model": name or type(self.module).__name__,
            "revision": commit or _hash_of_weights(self.module),
            "dtype": str(self.dtype).removeprefix("torch."),
            "hooks": {
                field: path + ":input" * is_input for field, (path, is_input) in self._hooks.items()
            },
        }

    def _blocks(self) -> tuple[str, int]:
        """The name and length of the list of modules that has the most weights."""
        lists = [
            (sum(weight.numel() for weight in module.parameters()), name, len(module))
            for name, module in self.module.named_modules()
            if isinstance(module, torch.nn.ModuleList)
        ]
        if not lists:
            raise InvalidError("this model has no list of blocks, so name its modules with `hooks`")
        return max(lists)[1:]

    def _layer_hook(self, layer: Any) -> tuple[str, str]:
        if isinstance(layer, str) and layer == "last":
            base = getattr(self.module, "base_model", self.module)
            return "last_hidden_state", next(n for n, m in self.module.named_modules() if m is base)
        blocks, count = self._blocks()
        try:
            number = _arguments.integer("a layer", layer, -count, count - 1) % count
        except InvalidError:
            raise InvalidError(
                f"there is no layer {layer!r}; this model has the layers 0 to {count - 1}, and "
                '"last" for its last hidden state'
            ) from None
        return f"layer_{number}", f"{blocks}.{number}"

    def _module_named(self, path: str) -> str:
        """A base model's modules may be named with its prefix, or without."""
        names = [name for name, _ in self.module.named_modules(remove_duplicate=False)]
        prefix = f"{getattr(self.module, 'base_model_prefix', '')}."
        for name in (path, path.removeprefix(prefix), prefix + path):
            if name in names:
                return name
        first = [
            name
            for name in names
            if name and all(not n.isdigit() or n == "0" for n in name.split("."))
        ]
        raise InvalidError(
            f"the model has no module {path!r}. The nearest are "
            f"{difflib.get_close_matches(path, names, 3, 0)}. It has {', '.join(first[:60])}, and "
            "the same with other numbers"
        )

    def set_hooks(self, layers: Any, hooks: Any) -> None:
        if hooks is not None and not isinstance(hooks, Mapping):
            raise InvalidError(f'hooks is a dict such as {{"mlp": "h.6.mlp"}}, not {hooks!r}')
        for layer in [] if layers is None else _arguments.one_or_several("layers", layers):
            field, path = self._layer_hook(layer)
            self._hooks[field] = path, False
        for field, given in (hooks or {}).items():
            path, _, side = _arguments.text("a hook's module", given).decode().partition(":")
            if side not in ("", "input", "output"):
                raise InvalidError(f'hook {given!r} may end in ":input" or ":output", only')
            if field in (*self._hooks, "tokens", "loss_mask"):
                raise InvalidError(f"capture writes a field {field!r} already; rename that hook")
            self._hooks[field] = self._module_named(path), side == "input"
        if not self._hooks:
            raise InvalidError("say what to capture, with `layers` or `hooks`")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = [module for module in self.module.modules() if module.training]
        self.module.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _placed(self, value: Any) -> Any:
        tensor = torch.as_tensor(value) if hasattr(value, "ndim") else None
        if tensor is None:
            return value
        tensor = tensor.to(self.dtype) if tensor.is_floating_point() else tensor
        return _cuda.start_upload(tensor, self.device) if tensor.is_cpu else tensor.to(self.device)

    def run(self, inputs: Any, dtype: Any) -> dict[str, Any]:
        """Each hook's tensor. `inputs` is a dict of arguments, a list of them, or one."""
        found: dict[str, Any] = {}

        def note(field: str, _: Any, *values: Any) -> None:
            if field in found:
                return
            if (tensor := _first_tensor(values)) is None:
                raise InvalidError(f"hook {field!r} gets no tensor; choose another module")
            is_last = len(found) + 1 == len(self._hooks)
            # A later module may change it in place.
            found[field] = tensor.to(
                dtype if tensor.is_floating_point() else None, copy=not is_last
            )
            if is_last:
                raise _Done

        def note_output(field: str, module: Any, _: Any, output: Any) -> None:
            note(field, module, output)

        named = (
            {name: self._placed(of) for name, of in inputs.items()}
            if isinstance(inputs, Mapping)
            else {}
        )
        listed = [] if named else inputs if isinstance(inputs, list | tuple) else [inputs]
        if self._is_transformers and self.accepts("use_cache"):
            named["use_cache"] = False
        with ExitStack() as hooked, torch.inference_mode(), suppress(_Done):
            for field, (path, is_input) in self._hooks.items():
                module = self.module.get_submodule(path)
                hooked.enter_context(
                    module.register_forward_pre_hook(partial(note, field), with_kwargs=True)
                    if is_input
                    else module.register_forward_hook(partial(note_output, field))
                )
            self.module(*map(self._placed, listed), **named)
        if silent := [self._hooks[field][0] for field in self._hooks if field not in found]:
            raise InvalidError(
                f"the forward pass never calls {silent[0]!r}; hook a module that it does"
            )
        return found
