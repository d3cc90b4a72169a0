"""Runs a mesh, its actors and a plan of faults from start to end."""

import logging
import math
import os
import time
from contextlib import ExitStack, closing

from cotal_sync.testing import LocalMesh
from tests.faults import handlers, monitor, plan
from tests.faults.actor import ActorOptions
from tests.faults.history import History, Journal, Unexpected
from tests.faults.injector import FaultInjector
from tests.faults.processes import ActorProcess, RunAborted
from tests.faults.relay import Link
from tests.faults.streams import Auditor
from tests.support.cluster import ELECTION, Cluster

#: Roughly the seconds that a fault spends on restarts, elections and expiring credentials.
_FAULT_OVERHEAD = 0.5


def run(folder, setup, *, messages, faults, seed, limit):
    """Returns the history, which is also left in ``folder``, and what the broker held at the end.

    Senders go on until the faults are over and they have ``messages`` receipts between them.
    After ``limit`` seconds the run is cut short, which the history notes as a failure.
    """
    deadline = time.monotonic() + limit
    schedule = plan.draw(seed, faults, setup)
    quota = math.ceil(messages / len(plan.SENDERS))
    seconds = max(1, sum(fault.seconds + fault.pause + _FAULT_OVERHEAD for fault in schedule))
    with ExitStack() as stack:
        journal = stack.enter_context(closing(Journal(folder, "runner")))
        errors = monitor.ErrorRecorder(journal, "runner")
        logging.getLogger("cotal_sync").addHandler(errors)
        stack.callback(logging.getLogger("cotal_sync").removeHandler, errors)
        mesh = stack.enter_context(_make_mesh(setup))
        stack.callback(_keep_logs, mesh, setup, folder)
        auditor = stack.enter_context(closing(Auditor(mesh, journal)))
        with closing(Run(mesh, setup, auditor, journal, deadline)) as this_run:
            try:
                this_run.start(folder, seed=seed, quota=quota, rate=quota / seconds)
                this_run.inject(schedule)
                this_run.finish()
            except RunAborted as error:
                journal.note(Unexpected("runner", str(error)))
        for line in mesh.permission_violations():
            journal.note(Unexpected("broker", line))
        contents = auditor.read()
    return History.read(folder), contents


def _make_mesh(setup):
    options = {"auth": setup.auth, "ack_wait": setup.ack_wait, "presence_ttl": plan.PRESENCE_TTL}
    # An endpoint that learnt the nodes' own addresses would go around its relays.
    return Cluster(advertise=False, **options) if setup.cluster else LocalMesh(**options)


def _keep_logs(mesh, setup, folder):
    brokers = {node.name: node for node in mesh.nodes} if setup.cluster else {"broker": mesh}
    for name, broker in brokers.items():
        (folder / f"{name}.log").write_text(broker.log())


class Run:
    """The participants of a run, and its three phases."""

    def __init__(self, mesh, setup, auditor, journal, deadline):
        self._mesh = mesh
        self._setup = setup
        self._auditor = auditor
        self._journal = journal
        self._deadline = deadline
        self._cleanup = ExitStack()
        self._links = {}
        self._creds = {}
        self._processes = {}

    def start(self, folder, **traffic):
        setup = self._setup
        for channel in setup.channels:
            self._mesh.set_channel(channel, delivery_class=channel, replay_window="2m")
        ports = [node.port for node in self._mesh.nodes] if setup.cluster else [self._mesh.port]
        for name in (*plan.ACTORS, plan.AGENT):
            self._links[name] = self._cleanup.enter_context(closing(Link(ports)))
            ports.append(ports.pop(0))  # So that each node starts with some of the clients.
        if setup.auth:
            self._mint()
        self._start_agent()
        for name in plan.ACTORS:
            options = ActorOptions(
                actor=name,
                parent=os.getpid(),
                folder=str(folder),
                servers=self._links[name].urls,
                creds=os.fspath(self._creds[name]) if setup.auth else None,
                channels=setup.channels,
                ack_wait=setup.ack_wait,
                **traffic,
            )
            self._processes[name] = ActorProcess(options)
            self._cleanup.callback(self._processes[name].kill)
        self._tell_all("start")
        self._tell_all("await_recovery")

    def inject(self, schedule):
        targets = self._processes, self._links, self._creds
        injector = FaultInjector(self._mesh, self._auditor, self._journal, *targets)
        self._tell_all("start_traffic")
        for fault in schedule:
            if time.monotonic() > self._deadline:
                raise RunAborted("the faults were not over in time")
            injector.inject(fault)

    def finish(self):
        self._tell_all("stop_traffic")
        self._auditor.wait_until_drained(self._setup.ack_wait, self._deadline)
        self._tell_all("await_recovery")
        self._tell_all("await_posts")
        self._links[plan.FAST_CLOCK].cut()
        self._tell_all("await_offline")
        self._links[plan.FAST_CLOCK].mend()
        self._tell_all("await_recovery")
        self._tell_all("finish")

    def close(self):
        self._cleanup.close()

    def _mint(self):
        """The askers share one credential."""
        minted = {}
        for name in self._links:
            identity = plan.identity(name)
            minted[identity] = self._creds[name] = minted.get(identity) or self._mesh.mint(
                actor=identity,
                lifecycle_uid=plan.lifecycle_uid(name),
                role=plan.role(name),
                read=self._setup.channels if name in plan.WORKERS else (),
                post=self._setup.channels if name in plan.SENDERS else (),
            )

    def _start_agent(self):
        name = plan.AGENT
        fixed = {"actor": name, "lifecycle_uid": plan.lifecycle_uid(name)}
        agent = self._mesh.agent(
            name,
            handlers.agent_script(self._journal),
            servers=self._links[name].urls,
            timeout=ELECTION,
            **({"creds": self._creds[name]} if self._setup.auth else fixed),
        )
        self._cleanup.callback(agent.stop)

    def _tell_all(self, command):
        for process in self._processes.values():
            process.command(command)
        for process in self._processes.values():
            process.wait_for(command, self._deadline)
