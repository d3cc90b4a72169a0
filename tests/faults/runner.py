"""Runs a mesh, its actors and a plan of faults from start to end."""

import math
import time
from contextlib import ExitStack, closing

from cotal_sync.testing import LocalMesh
from tests.faults import plan, store
from tests.faults.cast import Member, OutOfTime, mint
from tests.faults.history import Broke, History, Journal
from tests.faults.nemesis import Nemesis
from tests.support.wire import Wire


def run(folder, *, messages, faults, seed, auth, limit):
    """Returns the history, which is also left in ``folder``, and what the broker held at the end.

    Senders go on until the faults are over and they have ``messages`` receipts between them.
    After ``limit`` seconds the run is cut short, which the history notes as a failure.
    """
    deadline, schedule = time.monotonic() + limit, plan.draw(seed, faults, auth)
    quota = math.ceil(messages / len(plan.SENDERS))
    seconds = max(1, sum(fault.seconds + fault.pause for fault in schedule))
    pace = {"seed": seed, "quota": quota, "rate": quota / seconds}
    with ExitStack() as stack:
        journal = stack.enter_context(closing(Journal(folder, "runner")))
        mesh = stack.enter_context(
            LocalMesh(auth=auth, ack_wait=plan.ACK_WAIT, presence_ttl=plan.PRESENCE_TTL)
        )
        stack.callback(lambda: (folder / "broker.log").write_text(mesh.log()))
        wire = stack.enter_context(closing(Wire(mesh)))
        store.note_heartbeats(wire, journal)
        with ExitStack() as members:
            cast = {
                name: members.enter_context(closing(Member(name, mesh, creds, folder, **pace)))
                for name, creds in mint(mesh).items()
            }
            try:
                _perform(mesh, wire, cast, journal, schedule, deadline)
            except OutOfTime as error:
                journal.note(Broke("runner", str(error)))
        for line in mesh.permission_violations():
            journal.note(Broke("broker", line))
        held = store.read(wire)
    return History.read(folder), held


def _perform(mesh, wire, cast, journal, schedule, deadline):
    def everyone(order, until=None):
        for member in cast.values() if order else ():
            member.order(order)
        for member in cast.values() if until else ():
            member.wait_for(until, deadline)

    everyone(None, until="ready")
    nemesis = Nemesis(mesh, wire, cast, journal)
    everyone("go")
    for fault in schedule:
        if time.monotonic() > deadline:
            raise OutOfTime("the faults were not over in time")
        nemesis.inject(fault)
    everyone("hush", until="quiet")
    store.wait_until_drained(wire, deadline)
    everyone("finish", until="done")
