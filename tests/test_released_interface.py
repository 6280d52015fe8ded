"""Every documented name, argument, flag and variable of a release still works."""

import importlib
import inspect
import json
from inspect import Parameter
from pathlib import Path

import numpy as np
import pytest
from fp16gemm.models.commands import train
from fp16gemm.models.training.settings import load_settings

from fp16gemm import Policy, matmul, use_backend
from tests.support import interface

pytestmark = pytest.mark.usefixtures("on_cpu")

RELEASED = json.loads((Path(__file__).parent / "data/interface_0.1.0.json").read_text())
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))


def check_calls_still_bind(released, current):
    """Arguments keep their names, places and defaults, and none became required."""
    old, new = parse(released).parameters, parse(current)
    named = [p for p in old.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p.name for p in named if p.kind in POSITIONAL]
    in_order = [p.name for p in new.parameters.values() if p.kind in POSITIONAL]
    assert in_order[: len(positional)] == positional
    unnamed = [None for p in named if p.kind == p.POSITIONAL_ONLY]
    for given in named, [p for p in named if p.default is p.empty]:
        new.bind(*unnamed, **{p.name: None for p in given if p.kind != p.POSITIONAL_ONLY})
    for p in named:
        assert p.default is p.empty or new.parameters[p.name].default == p.default, p.name
    variadic = {p.kind for p in old.values() if p not in named}
    assert variadic <= {p.kind for p in new.parameters.values()}


def check(released, value):
    if "signature" in released:
        check_calls_still_bind(released["signature"], interface.parameters(value))
    if "extends" in released:
        assert interface.describe(value)["extends"] == released["extends"]
    for name, member in released.get("members", {}).items():
        assert hasattr(value, name) or name in interface.members(value)
        check(member, getattr(value, name, None))


@pytest.mark.parametrize(
    "module, name",
    [(module, name) for module, names in RELEASED["modules"].items() for name in names],
)
def test_names_and_arguments(module, name):
    check(RELEASED["modules"][module][name], getattr(importlib.import_module(module), name))


@pytest.mark.parametrize(
    "current", ["(b, a, *, c=1)", "(a, b, *, c=2)", "(a, b, d, *, c=1)", "(a, b)", "(a, b, *, c)"]
)
def test_a_changed_signature_is_noticed(current):
    check_calls_still_bind("(a, b, *, c=1)", "(a, b, d=0, *, e=1, c=1)")
    with pytest.raises((AssertionError, TypeError)):
        check_calls_still_bind("(a, b, *, c=1)", current)


def test_results_keep_their_attributes():
    results = interface.results()
    for kind, names in RELEASED["results"].items():
        assert [name for name in names if not hasattr(results[kind], name)] == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags(command):
    current = interface.flags(command)
    for flag, released in RELEASED["commands"][command].items():
        now = current[flag]
        # A flag that took one value may come to take several.
        assert now["nargs"] == released["nargs"] or (released["nargs"], now["nargs"]) == (None, "+")
        assert not now["choices"] or set(released["choices"]) <= set(now["choices"]), flag


@pytest.mark.parametrize(
    "key, value",
    [(key, value) for key, values in RELEASED["config_choices"].items() for value in values],
)
def test_the_values_of_flags_reach_the_trainer(monkeypatch, tmp_path, key, value):
    """The parser takes any text, and the settings are what refuses one."""
    taken = []
    monkeypatch.setattr(train, "train", lambda flags, *_, **__: taken.append(load_settings(flags)))
    (tmp_path / "a.toml").write_text(f'[model]\n{key} = "{value}"')
    flags = ["--config", str(tmp_path / "a.toml")] if key == "family" else [f"--{key}", value]
    needs_data = key == "task" and value != "mlm"
    assert train.main([*flags, *["--data", "a.csv"] * needs_data]) == 0
    assert getattr(taken[0].model if key == "family" else taken[0], key) == value


def test_config_keys():
    assert set(RELEASED["config_keys"]) <= set(interface.config_keys())


def test_names_of_precisions_and_back_ends():
    precisions = RELEASED["precisions"]
    assert {name: Policy(name).forward for name in precisions} == precisions
    for name in RELEASED["backends"]:
        with use_backend(name):  # It raises for a name that it does not know.
            pass


@pytest.mark.parametrize("name", RELEASED["variables"])
def test_variables_are_still_read(monkeypatch, name):
    monkeypatch.setenv(name, "nonsense")
    ones = np.ones((2, 2), np.float16)
    with pytest.raises(ValueError, match=name):
        matmul(ones, ones, precision=None if "PRECISION" in name else "fp16_acc32")
