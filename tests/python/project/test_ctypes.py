"""The package's ctypes declarations agree with latentd.h, as the C compiler reads it."""

import ctypes
import importlib
import pkgutil
import re

from support import ROOT, run

import latentd
from latentd._ffi._library import lib

HEADER = ROOT / "client/include/latentd.h"
ONLY_IN_PYTHON = {"latentd._loader._workers._Shared"}


def structs(base=ctypes.Structure):
    for kind in base.__subclasses__():
        name = f"{kind.__module__}.{kind.__name__}"
        if name.startswith("latentd.") and name not in ONLY_IN_PYTHON:
            yield kind
        yield from structs(kind)


def sources():
    return {path: path.read_text() for path in (ROOT / "client/python/latentd").rglob("*.py")}


def header():
    return re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.S)


def c_name(kind):
    return "latentd" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), kind.__name__)


def test_every_struct_has_the_compilers_layout():
    # Only these are imported, since the others may need a framework.
    declaring = {path.stem for path, text in sources().items() if "Structure)" in text}
    for module in pkgutil.walk_packages(latentd.__path__, "latentd."):
        if module.name.rpartition(".")[2] in declaring:
            importlib.import_module(module.name)
    kinds, checks = list(structs()), []
    assert len(kinds) >= 27
    for kind in kinds:
        name = c_name(kind)
        # A member that is left out may hide in padding, so the names are compared too.
        body = re.search(rf"struct {name} {{(.*?)}} {name};", header(), re.S)[1]
        body = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body, flags=re.S)
        members = re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)
        assert [member for member, _ in kind._fields_] == members, name
        checks.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for member in members:
            field = getattr(kind, member)
            checks.append(f"offsetof({name}, {member}) == {field.offset}")
            checks.append(f"sizeof((({name} *)0)->{member}) == {field.size}")
    code = "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    run("cc", "-fsyntax-only", "-include", HEADER, "-xc", "-", input=code)


def test_every_function_is_in_the_header_with_as_many_parameters():
    declared = {
        name: 0 if parameters == "void" else parameters.count(",") + 1
        for name, parameters in re.findall(r"\b(latentd_\w+)\(([^()]*)\);", header())
    }
    used = set(re.findall(r"lib\.(latentd_\w+)", "".join(sources().values())))
    used |= {name for name in vars(lib) if name.startswith("latentd_")}
    assert len(used) >= 50
    counts = {name: len(getattr(lib, name).argtypes) for name in used}
    assert counts == {name: declared.get(name) for name in used}
