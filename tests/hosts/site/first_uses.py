"""Uses each feature for the first time, and prints the modules that this imports.

They are sorted by whether a fork on another thread would have waited for the import.
"""

import contextlib
import dataclasses
import datetime
import enum
import json
import sys
import threading
import uuid
from decimal import Decimal

import cotal_sync
from cotal_sync._runtime import fork_gate


class Size(enum.Enum):
    LARGE = "large"


@dataclasses.dataclass
class Order:
    id: uuid.UUID
    size: Size
    prices: list[Decimal]
    due: datetime.datetime | None


class ImportRecorder:
    """A finder that finds nothing."""

    def __init__(self):
        self.modules = {"guarded": [], "unguarded": []}

    def find_spec(self, name, path, target=None):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        if frame:  # Otherwise it is a search, which locks no module.
            threads = [thread for thread, *_ in fork_gate._blocks.copy().values()]
            self.modules["guarded" if threading.get_ident() in threads else "unguarded"].append(
                name
            )


def misspell(dm):
    return dm.txet


def use_each_feature(mesh):
    order = Order(uuid.uuid4(), Size.LARGE, [Decimal("1.5")], datetime.datetime(2020, 1, 1))
    handled = []
    mesh.on_task(lambda task: handled.append(task.data_as(Order)) or task.reply("ok"))
    mesh.on_dm(misspell, max_attempts=1)
    mesh.instrument()
    with mesh.start():
        mesh.multicast("general", data=order)
        assert mesh.channel_history("general")[-1].data_as(Order) == order
        assert len(mesh.map_role("scorer", [order], progress=True)) == 1
        assert handled == [order]
        assert mesh.conversation("claude").ask("q").text == "answer to: q"
        assert mesh.invoke_service("billing", "refund", {"order": 17}) == 17
        assert list(mesh.list_agents()) == []
        with contextlib.suppress(cotal_sync.RemoteError):
            mesh.ask(mesh.id, "this fails")
        assert len(mesh.failed()) == 1
        assert mesh.roster()._repr_html_()
        assert mesh.health()["ok"]


recorder = ImportRecorder()
sys.meta_path.insert(0, recorder)
use_each_feature(cotal_sync.CotalEndpoint.from_env(**json.loads(sys.argv[1])))
print(json.dumps(recorder.modules))
