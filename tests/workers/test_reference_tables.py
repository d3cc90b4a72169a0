"""The manual's tables list what the source has, no more and no less."""

import ast
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import cotal_sync
from cotal_sync import errors

ROOT = Path(__file__).parents[2]


def rows(page, heading):
    """The cells of the first table under a heading, without its header."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1]
    table = re.search(r"^\|-.*\n((?:\|.*\n)+)", section, re.MULTILINE)[1]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()]


def names_in(cell):
    return re.findall("`(.*?)`", cell)


def listed(page, heading, column=0):
    """The names in one column of a table, sorted. One that is listed twice is there twice."""
    return sorted(name for row in rows(page, heading) for name in names_in(row[column]))


def warning_codes():
    for path in (ROOT / "cotal_sync").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if not isinstance(call, ast.Call):
                continue
            function = ast.unparse(call.func)
            if function.endswith("CotalWarning"):
                codes = [each.value for each in call.keywords if each.arg == "code"]
            elif re.search(r"(?<!^warnings)\.warn(_sparingly|_once)?$", function):
                codes = call.args[:1]
            else:
                continue
            # Only the helpers that pass a code along may have one that is not spelled out.
            if path.name != "context.py":
                assert codes and isinstance(codes[0], ast.Constant), f"{path}:{call.lineno}"
                yield codes[0].value


def test_every_warning_code_is_listed():
    assert listed("reference.md", "Warning codes") == sorted(set(warning_codes()))


def test_every_event_is_listed():
    assert listed("reference.md", "Events") == sorted(get_args(cotal_sync.EventName))


def test_every_error_is_listed_with_its_bases_and_its_code():
    expected = []
    for name, error in inspect.getmembers(errors, inspect.isclass):
        if issubclass(error, errors.CotalError):
            bases = [base for base in error.__bases__ if base not in (errors.CotalError, Exception)]
            expected.append([[name], [base.__name__ for base in bases], [error.code]])
    table = [[names_in(cell) for cell in row[:3]] for row in rows("reference.md", "Errors")]
    assert sorted(table) == sorted(expected)


def test_every_option_is_listed():
    options = inspect.signature(cotal_sync.CotalEndpoint).parameters.keys() - {"link"}
    assert listed("connecting.md", "Options", column=1) == sorted(options)


def test_every_key_of_health_is_listed():
    assert listed("observability.md", "Health") == sorted(cotal_sync.Health.__annotations__)


@pytest.mark.parametrize(
    ("page", "heading", "closed_set"),
    [
        ("workers.md", "The failed list", cotal_sync.FailureReason),
        ("corner-cases.md", "Conversations", cotal_sync.WaitReason),
    ],
)
def test_every_reason_is_listed(page, heading, closed_set):
    assert listed(page, heading) == sorted(get_args(closed_set))
