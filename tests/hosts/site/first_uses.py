"""Uses each feature for the first time, while another thread forks at every import that follows.

It prints the modules whose import a fork waited for, and those in whose midst one happened.
"""

import dataclasses
import datetime
import enum
import json
import os
import sys
import threading
import traceback
import uuid
import warnings
from decimal import Decimal
from importlib import _bootstrap

import cotal_sync

#: Seconds that a fork has to get ahead of an import.
HEAD_START = 0.25


class Size(enum.Enum):
    LARGE = "large"


@dataclasses.dataclass
class Order:
    id: uuid.UUID
    size: Size
    prices: list[Decimal]
    due: datetime.datetime | None


def hold_up_for_a_fork(name, *where):
    """Takes the place of importlib's search for a module, which runs with the module's lock held.

    A finder would not do: it runs under the global import lock, which every fork waits for.
    """
    callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
    is_outermost = callers.count("_find_and_load") == 1
    if is_outermost:
        forked = threading.Event()
        forker = threading.Thread(target=fork_and_reap, args=[forked], daemon=True)
        forkers.append(forker)
        forker.start()
        report["interrupted" if forked.wait(HEAD_START) else "awaited"].append(name)
    return find_spec(name, *where)


def fork_and_reap(forked):
    if (child := os.fork()) == 0:
        os._exit(0)
    forked.set()
    os.waitpid(child, 0)


def use_each_feature(mesh):
    order = Order(uuid.uuid4(), Size.LARGE, [Decimal("1.5")], datetime.datetime(2020, 1, 1))
    handled = []
    mesh.on_task(lambda task: handled.append(task.data_as(Order)) or task.reply("ok"))
    mesh.instrument()
    with mesh.start():
        mesh.multicast("general", data=order)
        assert mesh.channel_history("general")[-1].data_as(Order) == order
        assert len(mesh.map_role("scorer", [order], progress=True)) == 1
        assert handled == [order]
        assert mesh.conversation("claude").ask("q").text == "answer to: q"
        assert mesh.invoke_service("billing", "refund", {"order": 17}) == 17
        assert list(mesh.list_agents()) == []
        assert list(mesh.failed()) == []
        assert mesh.roster()._repr_html_()
        assert mesh.health()["ok"]


warnings.filterwarnings("ignore", "This process .* is multi-threaded")
report = {"awaited": [], "interrupted": []}
forkers = []
find_spec = _bootstrap._find_spec
_bootstrap._find_spec = hold_up_for_a_fork
use_each_feature(cotal_sync.CotalEndpoint.from_env(**json.loads(sys.argv[1])))
_bootstrap._find_spec = find_spec
for forker in forkers:
    forker.join()
print(json.dumps(report))
