"""The API explains itself: to help(), to type checkers, and at run time."""

import importlib.metadata
import inspect
import math
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import cotal_sync
import cotal_sync.testing
from tests.support import Seen, echo

ROOT = Path(__file__).parents[2]
PUBLIC = {
    name: getattr(package, name)
    for package in (cotal_sync, cotal_sync.testing)
    for name in package.__all__
}


def public_functions():
    for name, value in PUBLIC.items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value):
            for member, found in vars(value).items():
                function = getattr(found, "fget", getattr(found, "__func__", found))
                if inspect.isfunction(function) and not member.startswith("_"):
                    yield f"{name}.{member}", function


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_connect_and_the_endpoint_list_every_option_with_the_same_type_and_default():
    options = keywords(cotal_sync.CotalEndpoint)
    assert options == keywords(cotal_sync.connect)
    hints = typing.get_type_hints(cotal_sync.connect)
    assert {name: hints[name] for name in options} == typing.get_type_hints(cotal_sync.Options)
    assert [name for name, each in options.items() if each.default is each.empty] == ["name"]
    assert [name for name in options if f"{name}: " not in cotal_sync.CotalEndpoint.__doc__] == []


@pytest.mark.parametrize("method", ["on_dm", "on_task", "on_channel"])
def test_a_handler_method_lists_every_option(method):
    listed = keywords(getattr(cotal_sync.CotalEndpoint, method)).keys() - {"replay"}
    assert listed == cotal_sync.HandlerOptions.__annotations__.keys()


def test_type_hints_resolve_on_every_public_name():
    classes = [value for value in PUBLIC.values() if inspect.isclass(value)]
    own_inits = [vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)]
    for value in (*classes, *own_inits, *dict(public_functions()).values()):
        assert isinstance(typing.get_type_hints(value), dict)


def test_every_public_method_documents_its_arguments_and_result():
    lacking = []
    for name, function in public_functions():
        doc = inspect.getdoc(function) or ""
        signature = inspect.signature(function)
        is_property = isinstance(
            getattr(PUBLIC.get(name.split(".")[0]), name.split(".")[-1], 0), property
        )
        if not doc:
            lacking.append((name, "a docstring"))
        if not re.search(r"(arguments it takes|takes the arguments of)", doc):
            missing = [key for key in signature.parameters if f"    {key}: " not in doc]
            lacking += [(name, key) for key in missing if key not in ("self", "cls")]
        if signature.return_annotation != "None" and not (is_property or "Returns:" in doc):
            lacking.append((name, "Returns"))
    assert not lacking, str(lacking)


@pytest.mark.timeout(600)
def test_mypy_accepts_right_calls_and_catches_each_mistake():
    sample = ROOT / "tests" / "api" / "typed_calls.py"
    lines = sample.read_text().splitlines()
    expected = {number for number, line in enumerate(lines, 1) if "# wrong" in line}
    command = [sys.executable, "-m", "mypy", "--strict", sample]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {int(number) for number in re.findall(r"typed_calls.py:(\d+): error", output)}
    assert found == expected and len(expected) >= 4, output


def test_the_version_is_the_distributions():
    assert cotal_sync.__version__ == importlib.metadata.version("cotal-sync")


def test_from_env_suggests_the_option_that_was_meant():
    with pytest.raises(TypeError, match="did you mean 'channels'"):
        cotal_sync.CotalEndpoint.from_env(name="a", chanels=[])


@pytest.mark.mesh(auth=True)
def test_infinity_is_a_valid_timeout_everywhere(mesh):
    forever = {"timeout": math.inf}
    bob = mesh.endpoint("bob", role="r", **forever).start(**forever)
    bob.on_task(echo, max_hold=math.inf)
    listener = mesh.peer("ann", lambda dm: "yes" if dm.text == "?" else None)
    assert bob.ask("ann", "?", **forever).reply("thanks", **forever)
    assert listener.wait(2, **forever)
    assert bob.ask_role("r", "x", **forever).text == "x"
    assert bob.futures.ask("ann", "?", **forever).result().text == "yes"
    assert bob.multicast("news", "x", **forever) and bob.unicast(bob.id, "x", **forever)
    assert bob.receive(**forever).text == "x"
    assert bob.anycast_status(bob.anycast("other", "x", **forever), **forever)
    assert bob.join_channel("news", **forever).joined and bob.leave_channel("news", **forever)
    assert bob.list_channels(**forever) and bob.channel_history("news", **forever)
    bob.tap(lambda subject, message: None, **forever).close()
    assert bob.roster(**forever) and bob.wait_for_peer("ann", **forever)
    assert bob.wait_for_presence_snapshot(**forever) == "snapshot"
    assert bob.probe_liveness("delivery", **forever).responder == "bound"
    bob.set_status("working", **forever)
    bob.reconnect(**forever)
    bob.stop(**forever)
    only = cotal_sync.DmOnly(Seen(), settle_timeout=math.inf)
    mesh.connect("reader", creds=mesh.mint("dm-reader"), dm_only=only).stop()
