"""One process of a run, with one endpoint. It takes commands on stdin, one to a line.

Its argument is ``ActorOptions`` as a JSON object. It prints the name of each command that it has
carried out.
"""

import contextlib
import json
import logging
import os
import sys
import threading
import time
import traceback
from typing import NamedTuple

import psutil

from cotal_sync import CotalEndpoint, CotalError
from tests.faults import handlers, monitor, plan, traffic
from tests.faults.history import (
    Journal,
    LifecycleCall,
    Rebound,
    ReportedOffline,
    StillOnline,
    Unexpected,
)

_CALL_TIMEOUT = 2.0
_LONGEST_WAIT = 60.0


class ActorOptions(NamedTuple):
    """What the runner tells an actor. ``rate`` and ``quota`` count a sender's receipts."""

    actor: str
    parent: int
    folder: str
    servers: list[str]
    creds: str | None
    channels: tuple[str, ...]
    ack_wait: float
    seed: int
    rate: float
    quota: int


class Actor:
    """An endpoint and its threads. Each public method is a command."""

    def __init__(self, options, journal):
        self._options = options
        self._name = options.actor
        self._journal = journal
        self._store = os.path.join(options.folder, f"{plan.identity(self._name)}.db")
        CotalEndpoint(name="unused")  # It loads the library's code, which is no leak.
        self._meter = monitor.ResourceMeter(self._name)
        self._ending = threading.Event()
        self._callers = []
        self._started_at = 0.0
        self._worker = handlers.Worker(journal, self._name)
        self._endpoint = self._make_endpoint()

    def start(self):
        if self._name not in plan.PEERS:
            return
        # The timeout grows, so that a starved process gets through too.
        timeout = _CALL_TIMEOUT
        while not self._call("start", timeout):
            timeout = min(2 * timeout, _LONGEST_WAIT)
            time.sleep(0.1)
        self._started_at = time.monotonic()

    def start_traffic(self):
        self._callers = self._make_callers()
        for caller in self._callers:
            caller.start()

    def reconnect(self):
        self._call("reconnect", _CALL_TIMEOUT)

    def restart(self):
        self._call("stop", _CALL_TIMEOUT)
        self.start()

    def stop_traffic(self):
        self._ending.set()
        while self._callers:
            self._callers.pop().join()

    def await_recovery(self):
        """Wait for the endpoint to become healthy by itself, and to see every peer."""
        if not _within(_LONGEST_WAIT + self._options.ack_wait, self._has_recovered):
            problem = f"never recovered: it sees {self._online()}, and {self._endpoint.health()}"
            self._journal.note(Unexpected(self._name, problem))

    def await_posts(self):
        """Live posts wait behind a read of history, which an election holds up for seconds.

        Any that have not come by the end of this are left to the checker.
        """
        if self._name in plan.WORKERS:
            _within(_LONGEST_WAIT, self._has_newest_post)

    def await_offline(self):
        """The peer whose clock is ahead has been cut off, so its last row looks recent."""
        silent = plan.FAST_CLOCK
        if self._name != silent and not _within(
            _LONGEST_WAIT, lambda: silent not in self._online()
        ):
            self._journal.note(StillOnline(self._name, silent))

    def finish(self):
        # A renewal has two connections for a moment. One that has leaked stays, and is counted.
        _within(_LONGEST_WAIT / 4, lambda: len(psutil.Process().net_connections()) <= 1)
        # A running endpoint reads its creds file every 2 s. For each commit, SQLite opens a
        # journal and syncs the folder.
        passing = f"{self._store}-journal", self._options.folder, self._options.creds
        self._journal.note(self._meter.usage("idle", map(os.path.realpath, filter(None, passing))))
        self._call("stop", 10)
        self._endpoint = None

        def has_released_all():
            usage = self._meter.usage("stopped")
            return usage.threads <= 0 and usage.descriptors <= 0

        _within(_LONGEST_WAIT / 4, has_released_all)
        self._journal.note(self._meter.usage("stopped"))

    def _make_endpoint(self):
        name = self._name
        options = self._options
        fixed = {"actor": plan.identity(name), "lifecycle_uid": plan.lifecycle_uid(name)}
        endpoint = CotalEndpoint(
            servers=options.servers,
            space="main",
            name=plan.identity(name),
            role=plan.role(name),
            ack_wait=options.ack_wait,
            presence_ttl=plan.PRESENCE_TTL,
            store=self._store,
            **({"creds": options.creds} if options.creds else fixed),
        )
        endpoint.on("presence", self._on_presence)
        endpoint.on("error", self._on_error)
        endpoint.on("warning", self._on_error)
        if name == plan.ASKERS[0]:
            # Answers to calls that have timed out would otherwise stay in the inbox for good.
            endpoint.on("late-reply", lambda _: None)
        if name in plan.HANDLERS:
            # One of each pair has the single thread of the default, and the other has several.
            endpoint.on_dm(self._worker.handle, threads=1 if name.endswith("0") else 3)
            endpoint.on_task(self._worker.handle, threads=4)
        if name in plan.WORKERS:
            for channel in options.channels:
                endpoint.on_channel(channel, self._worker.handle_post)
        return endpoint

    def _make_callers(self):
        options = self._options
        context = traffic.Context(
            self._endpoint, self._journal, self._name, options.seed, self._ending
        )
        if self._name in plan.SENDERS:
            channels = enumerate(options.channels, start=1)
            return [
                traffic.Sender(context, 0, rate=options.rate, quota=options.quota),
                *(traffic.Poster(context, index, channel) for index, channel in channels),
            ]
        if self._name in plan.ASKERS:
            return [
                traffic.Asker(context, 0, "workers"),
                traffic.Asker(context, 1, "responders"),
                traffic.PeerTurnTaker(context, 2),
                traffic.AgentTurnTaker(context, 3, options.ack_wait),
                traffic.AgentTurnTaker(context, 4, options.ack_wait),
            ]
        return []

    def _on_presence(self, event):
        if event.type == "offline":
            peer = event.presence.card.id
            self._journal.note(ReportedOffline(self._name, peer, time.monotonic()))

    def _on_error(self, error):
        # A bare CotalError wraps an exception that the endpoint did not expect.
        if isinstance(error, CotalError) and type(error) is not CotalError:
            print(f"{time.monotonic():.3f} {error.code}: {error}", file=sys.stderr)
            if error.code == "presence-rebound":
                self._journal.note(Rebound(self._name, time.monotonic()))
        elif not isinstance(error, handlers.RefusedOnPurpose):
            self._journal.note(Unexpected(self._name, "".join(traceback.format_exception(error))))

    def _call(self, call, timeout):
        began = time.monotonic()
        if call == "start":
            self._worker.session = began
        outcome = "ok"
        try:
            getattr(self._endpoint, call)(timeout)
        except CotalError as error:
            outcome = error.code
            self._on_error(error)
        times = began, began + timeout, time.monotonic()
        self._journal.note(LifecycleCall(self._name, call, outcome, *times))
        return outcome == "ok"

    def _online(self):
        return {row.card.name for row in self._endpoint.roster() if row.status != "offline"}

    def _has_newest_post(self):
        with contextlib.suppress(CotalError):
            newest = self._endpoint.channel_history("live", limit=1)
            # A post that was made before the latest start will never come.
            due = (post.data for post in newest if post.data["made_at"] > self._started_at)
            return all(data["number"] in self._worker.recent_posts for data in due)
        return False

    def _has_recovered(self):
        with contextlib.suppress(CotalError):
            sees_all = self._online() == {*plan.PEERS, plan.AGENT}
            health = self._endpoint.health()
            well = health["ok"] and health["state"] == "connected"
            return well and sees_all and self._endpoint.roster().view.fresh
        return False


def _within(seconds, check):
    deadline = time.monotonic() + seconds
    while not check():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def main(options):
    journal = Journal(options.folder, options.actor)
    logging.getLogger().addHandler(monitor.ErrorRecorder(journal, options.actor))
    sys.excepthook = lambda *failure: logging.error("the actor failed", exc_info=failure)
    threading.excepthook = lambda failure: sys.excepthook(*failure[:3])
    monitor.watch_for_starvation(journal, options.actor, options.parent)
    actor = Actor(options, journal)
    for line in sys.stdin:
        command = line.strip()
        getattr(actor, command)()
        print(command, flush=True)


if __name__ == "__main__":
    main(ActorOptions(**json.loads(sys.argv[1])))
