"""Calls into the library from log handlers and finalizers, and endpoints that are dropped."""

import gc
import logging
import threading
import time
import warnings

import psutil
import pytest

import cotal_sync
from cotal_sync._runtime.executor import Executor
from cotal_sync._runtime.threads import ThreadBackend
from tests.support import MAX_WAIT, Seen, eventually


def test_a_log_handler_can_post_every_record_from_the_first_use_on(run, wire):
    def script(link):
        mesh = cotal_sync.CotalEndpoint(link, name="app")
        posted = []

        class ToMesh(logging.Handler):
            def emit(self, record):
                if record.name != "cotal_sync":
                    posted.append(mesh.multicast("logs", record.getMessage()).message.text)

        logging.basicConfig(level=logging.DEBUG, handlers=[ToMesh()])
        logging.getLogger("app").warning("from the application")
        mesh._sessions.running().post(logging.getLogger("asyncio").warning, "from the loop")
        while "from the loop" not in posted:
            time.sleep(0.01)
        print(posted[0])
        return mesh

    assert run(script).finish() == ["from the application"]


def test_a_stuck_log_handler_does_not_hold_up_the_loop(mesh, cleanup):
    entered, release = threading.Event(), threading.Event()

    class Stuck(logging.Handler):
        def emit(self, record):
            entered.set()
            release.wait(2 * MAX_WAIT)

    bob, logger, handler = mesh.connect("bob"), logging.getLogger("asyncio"), Stuck()
    logger.addHandler(handler)
    cleanup.callback(logger.removeHandler, handler)
    cleanup.callback(release.set)
    bob._sessions.running().post(logger.warning, "from the loop")
    assert entered.wait(MAX_WAIT)
    assert bob.multicast("news", "the loop runs").seq == 1


def test_a_credential_source_that_calls_its_endpoint_is_refused_at_once(make_mesh):
    mesh, refusals = make_mesh(auth=True), []
    creds = mesh.mint(post=[">"])

    def source():
        for call in (lambda: bob.multicast("news", "x"), lambda: bob.id):
            with pytest.raises(cotal_sync.UsageError, match="credential source") as refusal:
                call()
            refusals.append(refusal)
        return creds

    bob = mesh.endpoint("bob", creds=source)
    assert bob.multicast("news", "x").seq == 1
    assert len(refusals) == 2


def outcomes_of_calls(endpoint):
    """What each kind of call gives, when made from wherever this runs."""
    calls = {
        "send": lambda: endpoint.multicast("news", "sent all the same"),
        "future": lambda: endpoint.futures.multicast("news", "a future"),
        "ask": lambda: endpoint.ask("bob", "never sent"),
        "roster": endpoint.roster,
        "receive": endpoint.receive,
        "health": endpoint.health,
    }
    outcomes = {}
    for name, call in calls.items():
        try:
            outcomes[name] = type(call()).__name__
        except cotal_sync.CotalError as error:
            outcomes[name] = error.code
    return outcomes


@pytest.mark.parametrize("where", ["the loop", "a worker that holds its queue's lock"])
def test_a_finalizer_on_our_own_threads_never_waits_and_loses_no_send(mesh, wire, where):
    bob, seen = mesh.connect("bob", timeout=4 * MAX_WAIT), Seen()

    class Finalized:
        def __del__(self):
            seen(outcomes_of_calls(bob))

    class Key:
        def __hash__(self):  # A worker looks its key up while it holds the lock.
            if threading.current_thread().name == "worker" and not seen:
                Finalized()
            return 0

    if where == "the loop":
        bob._sessions.running().post(Finalized)
    else:
        queue = Executor("worker", id, 1, ThreadBackend())
        queue.close()
        queue.submit(None, Key())
    assert seen.wait() == [
        {"send": "outcome-unknown", "future": "_Future", "health": "dict"}
        | dict.fromkeys(("ask", "roster", "receive"), "usage")
    ]
    eventually(lambda: wire.state("CHAT")["messages"] == 2)


def test_a_finalizer_that_interrupts_a_futures_owner_can_send(mesh):
    bob = mesh.connect("bob", timeout=MAX_WAIT)
    bob.on_dm(questions := Seen())
    ask = bob.futures.ask(bob.id, "?")
    with ask._condition:  # As when the collector runs inside result().
        questions.wait()[0].reply("answered")
        eventually(lambda: not bob.health()["open_asks"])
        assert bob.multicast("news", "from the finalizer").seq == 1
    assert ask.result(MAX_WAIT).text == "answered"


def test_a_finalizer_on_the_loop_can_stop_an_endpoint(mesh):
    bob = mesh.connect("bob")
    bob._sessions.running().post(bob.stop)
    eventually(lambda: bob.health()["state"] == "stopped")


def connections_to(mesh):
    return sum(c.raddr[1:] == (mesh.port,) for c in psutil.Process().net_connections())


def test_a_dropped_caller_flushes_closes_and_warns(mesh, wire):
    before = connections_to(mesh)
    with pytest.warns(ResourceWarning, match="'web' was dropped") as caught:
        for _ in range(5):
            cotal_sync.CotalEndpoint(mesh.link, name="web").futures.multicast("hits", "x")
        cyclic = cotal_sync.CotalEndpoint(mesh.link, name="web")
        cyclic.on("warning", lambda _, own=cyclic: own)
        cyclic.multicast("hits", "x")
        del cyclic
        eventually(lambda: [gc.collect(), len(caught) >= 6][1])
    eventually(lambda: wire.state("CHAT")["messages"] == 6 and connections_to(mesh) == before)


def test_an_ask_an_answer_or_a_handler_keeps_a_dropped_endpoint_alive(run):
    def script(link):
        warnings.simplefilter("ignore", ResourceWarning)
        cotal_sync.connect(link, name="echo").on_dm(
            lambda dm: dm.message.reply_to or dm.reply(dm.text)
        )
        ask = cotal_sync.CotalEndpoint(link, name="web").futures.ask("echo", "hello")
        gc.collect()
        answer = ask.result()
        del ask
        gc.collect()
        print(answer.text, bool(answer.reply("thanks")))

    assert run(script).finish() == ["hello True"]


def test_tasks_run_once_threads_can_be_started_again(run):
    def script(link):
        worker, ran, codes = cotal_sync.connect(link, name="worker", role="r"), [], []
        worker.on("warning", lambda warning: codes.append(warning.code))
        worker.on_task(ran.append)
        threading.stack_size(1 << 46)  # The operating system now refuses every thread.
        worker.anycast("r", "first")
        while worker.health()["ok"]:
            time.sleep(0.01)
        print(worker.health()["problems"][0].partition(" (")[0])
        threading.stack_size(0)
        while not (ran and codes and worker.health()["ok"]):
            time.sleep(0.01)
        print(ran[0].text, *codes)

    assert run(script).finish() == [
        "work is waiting for a thread that could not be started",
        "first no-thread",
    ]
