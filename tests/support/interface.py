"""Describes the documented interface as JSON, so that a release's can be held against later code.

At a release, run `python -m tests.support.interface > tests/data/interface_VERSION.json`.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import flax.linen
import numpy as np
from fp16gemm.models.training.settings import _CHOICES, ModelSettings, Settings

import fp16gemm
from fp16gemm import cli
from fp16gemm.dispatch.request import BACKENDS
from fp16gemm.precision import _NAMES

MODULES = ("", ".linen", ".nnx", ".interleaved", ".models.pretrained")
VARIABLES = (
    "FP16GEMM_BACKEND",
    "FP16GEMM_CAPABILITY",
    "FP16GEMM_PRECISION",
    "FP16GEMM_STRICT",
    "MXNET_FC_TRUE_FP16",
)


def documented(names):
    """Those that the manual's code or quoted names hold. The map of the code is no manual."""
    root = Path(fp16gemm.__file__).parents[1]
    pages = [root / "README.md", *set(root.glob("docs/*.md")) - {root / "docs/code.md"}]
    code = re.findall(r"(?s)```.*?```|`.*?`", "\n".join(page.read_text("utf-8") for page in pages))
    words = {"__call__", *re.findall(r"\w+", " ".join(code).lower())}
    return [name for name in names if name.lower() in words]


def only_documented(described):
    members = described.get("members", {})
    return described | (
        {"members": {x: members[x] for x in documented(members)}} if members else {}
    )


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("fp16gemm", "models"))


def parameters(function):
    """Each as source code would spell it, with `...` for a default that is no plain value."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | tuple):
            default = None if default is None else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    found = dict(inspect.signature(function).parameters)
    if inspect.isclass(function) and issubclass(function, flax.linen.Module):
        del found["parent"], found["name"]  # Flax puts these last, and they are given by name.
    return str(inspect.Signature(map(bare, found.values()))).replace("=Ellipsis", "=...")


def members(cls):
    """The public attributes that our own code gives a class."""
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    public = [base for base in cls.__mro__ if is_ours(base) and base.__name__[0] != "_"]
    own = [name for base in public for name in vars(base)]
    inherited = {
        name for base in cls.__mro__ if base.__module__.startswith("flax") for name in dir(base)
    }
    return sorted({n for n in fields + own if n == "__call__" or not n.startswith("_")} - inherited)


def describe(value):
    """What a caller can rely on: a signature, a Flax layer that it extends, and members."""
    if not inspect.isclass(value):
        return {"signature": parameters(value)} if inspect.isroutine(value) else {}
    if issubclass(value, enum.Enum):
        return {"members": {name: {} for name in [*value.__members__, *members(value)]}}
    found = {"members": {name: describe(getattr(value, name, None)) for name in members(value)}}
    layers = [base for base in value.__mro__ if base.__module__.startswith("flax")]
    if layers and layers[0].__name__ not in ("Module", "PyTreeNode"):  # Flax's arguments vary.
        return found | {"extends": layers[0].__name__}
    return found | {"signature": parameters(value)}


def exports(module):
    own = [name for name, value in vars(module).items() if callable(value) and is_ours(value)]
    defined = [name for name in own if getattr(module, name).__module__ == module.__name__]
    return getattr(module, "__all__", [name for name in defined if not name.startswith("_")])


def results():
    """Objects that users get from us, though they never name their classes."""
    ones = np.ones((2, 2), np.float32)

    def product(x):
        return fp16gemm.matmul(x, x, precision="fp32")

    report = fp16gemm.audit(product, ones)
    return {"explain row": fp16gemm.explain(product, ones)[0], "audit report": report}


def flags(command):
    """Each flag and positional argument of a command, with how many values it takes, and which."""

    class Found(BaseException):
        pass

    def stop(parser, *args, **kwargs):
        raise Found(parser._actions)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            cli.main([command])
    except Found as found:
        return {
            name: {"nargs": action.nargs, "choices": list(action.choices or ())}
            for action in found.args[0]
            for name in action.option_strings or [action.dest]
        }


def config_keys():
    model = [f"model.{field.name}" for field in dataclasses.fields(ModelSettings)]
    return [field.name for field in dataclasses.fields(Settings) if field.name != "given"] + model


def interface():
    modules = {f"fp16gemm{name}": importlib.import_module(f"fp16gemm{name}") for name in MODULES}
    return {
        "modules": {
            path: {
                name: only_documented(describe(getattr(module, name))) for name in exports(module)
            }
            for path, module in modules.items()
        },
        "results": {name: documented(members(type(result))) for name, result in results().items()},
        "commands": {command: flags(command) for command in cli._COMMANDS},
        "config_keys": config_keys(),
        "config_choices": _CHOICES,
        "precisions": _NAMES,
        "backends": list(BACKENDS),
        "variables": VARIABLES,
    }


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
