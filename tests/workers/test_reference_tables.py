"""The manual's tables list what the source has, no more and no less."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

import cotal_sync
from cotal_sync import errors

ROOT = Path(__file__).parents[2]
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "ms": 0.001, "%": 0.01}

#: The constants behind each row of the table of limits. The broker sets those that have none.
LIMITS = {
    "A message, with its headers": [],
    "Nesting of a message or a roster row": ["_wire.jsontext.MAX_DEPTH"],
    "A name": ["_wire.names.MAX_NAME"],
    "A space, role or actor": ["_wire.names.MAX_TOKEN"],
    "A channel": ["_wire.names.MAX_CHANNEL"],
    "A conversation's `id`": ["conversation._MAX_ID"],
    "A link or server URL": ["_wire.links.MAX_LINK"],
    "A creds file or bearer": ["_wire.credentials.MAX_CREDENTIAL"],
    "A card, and the rest of a roster row": ["_config.card.MAX_ROW_PART"],
    "A handler's `threads`": ["_session.handlers._MAX_THREADS"],
    "A batch's `concurrency`": ["_rules.batching.MAX_WINDOW"],
    "The text of a failure": ["delivery._LONGEST_ERROR", "_wire.extensions._MAX_ERROR_TEXT"],
    "Unsettled futures": ["_runtime.futures.MAX_PENDING", "_runtime.futures.MAX_PENDING_BYTES"],
    "Sends written and not confirmed": [
        "_engine.sending.outbox._MAX_IN_FLIGHT",
        "_engine.sending.outbox._MAX_IN_FLIGHT_BYTES",
    ],
    "DMs held ahead of a handler": [
        "_rules.receiving._HORIZON",
        "_rules.receiving.MAX_AHEAD",
        "_nats.pull._HELD_BYTES",
    ],
    "DMs read ahead for idle threads": [
        "_engine.receiving.attempts._MAX_LOOK_AHEAD",
        "_engine.ports.MAX_QUEUED_BYTES",
    ],
    "Unacknowledged messages in an inbox or a role": [],
    "Messages that wait for a retry": [
        "_engine.receiving.window._RETRY_SHARE",
        "_engine.channels.dispatcher._MAX_RETRYING",
    ],
    "Posts that the broker keeps": [],
    "Durable posts that the broker keeps": ["_wire.envelopes.DEFAULT_COPY_LIMIT"],
    "Live posts queued for one handler or tap": [
        "_engine.ports.MAX_QUEUED",
        "_engine.ports.MAX_QUEUED_BYTES",
    ],
    "Posts that no handler has claimed": [
        "_engine.ports.MAX_QUEUED",
        "_engine.ports.MAX_QUEUED_BYTES",
    ],
    "A join's replay, without `backfill_floor`": [
        "_engine.ports.MAX_QUEUED",
        "_engine.ports.MAX_QUEUED_BYTES",
    ],
    "A history page": [
        "_engine.ports.MAX_QUEUED",
        "_engine.channels.history._PAGE_BYTES",
    ],
    "Ids remembered as handled": [
        "_rules.receiving.CAPACITY",
        "_engine.ports.MAX_QUEUED",
    ],
    "Offline rows in the roster": ["_rules.roster.MAX_OFFLINE", "_rules.roster.MAX_OFFLINE_BYTES"],
    "Queued events": ["_runtime.events.MAX_QUEUED"],
    "A service's contract": [
        "_wire.services.contracts.MAX_DOCUMENT",
        "_wire.services.contracts.MAX_CLOSURE",
        "_wire.services.contracts.MAX_REFERENCE_DEPTH",
        "_wire.services.contracts.MAX_CLUSTERS",
        "_wire.services.contracts.MAX_CONTRACT",
    ],
}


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


def numbers_in(cell):
    found = re.findall(r"(\d[\d,]*) ?(KiB|MiB|ms|%|)", cell)
    return [int(digits.replace(",", "")) * UNITS[unit] for digits, unit in found]


def constant(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"cotal_sync.{module}"), name)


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


def test_every_limit_is_the_one_in_the_source():
    table = {what: numbers_in(limit) for what, limit, _ in rows("reference.md", "Limits")}
    assert table.keys() == LIMITS.keys()
    for what, paths in LIMITS.items():
        for path in paths:
            assert pytest.approx(constant(path)) in table[what], path


def test_every_option_is_listed():
    options = inspect.signature(cotal_sync.CotalEndpoint).parameters.keys() - {"link"}
    assert listed("connecting.md", "Options", column=1) == sorted(options)


def test_every_key_of_health_is_listed():
    assert listed("observability.md", "Health") == sorted(cotal_sync.Health.__annotations__)


@pytest.mark.parametrize(
    ("page", "heading", "closed_set"),
    [
        ("workers.md", "The failed list", cotal_sync.FailureReason),
        ("conversations.md", "When no answer comes", cotal_sync.WaitReason),
    ],
)
def test_every_reason_is_listed(page, heading, closed_set):
    assert listed(page, heading) == sorted(get_args(closed_set))
