"""Scripts that end without stop()."""

import atexit
import threading
import time

import cotal_sync
from tests.hosts.programs import PROMPT, green_or_not
from tests.support import MAX_WAIT, Seen, eventually


@green_or_not
def test_exit_flushes_sends_and_acks_and_says_goodbye(run, mesh, wire, green):
    def script(link):
        mesh = cotal_sync.connect(link, name="brief", actor="brief", lifecycle_uid="b" * 26)
        deliveries = [mesh.receive() for _ in range(3)]
        for number in range(500):
            mesh.futures.multicast("results", data=number)
        for delivery in deliveries:
            delivery.ack()

    program, sender = run(script, green=green), mesh.connect("sender")
    brief = sender.wait_for_peer("brief", timeout=MAX_WAIT).card
    for number in range(3):
        sender.unicast("brief", data=number)
    assert program.finish() == []
    assert wire.state("CHAT")["messages"] == 500
    eventually(lambda: wire.is_drained(brief))
    assert wire.get("presence", brief.id)["status"] == "offline"


def test_exit_connects_for_a_send_that_was_accepted_first(run, wire):
    def script(link):
        link = link.replace("127.0.0.1", "localhost")
        mesh = cotal_sync.CotalEndpoint(link, name="brief")
        mesh.futures.multicast("results", "last words")
        return mesh

    run(script).finish()
    assert [message["parts"][0]["text"] for *_, message in wire.stored("CHAT")] == ["last words"]


@green_or_not
def test_exit_with_a_stuck_handler_is_prompt_and_hands_the_task_on(run, mesh, green):
    def script(link):
        mesh, stuck = cotal_sync.connect(link, name="stuck", role="builder"), threading.Event()
        mesh.on_task(lambda task: (stuck.set(), time.sleep(600)))
        stuck.wait()
        print("leaving")

    program, successor = run(script, green=green), mesh.endpoint("next", role="builder")
    mesh.endpoint("boss").anycast("builder", "build it")
    assert program.line() == "leaving"
    assert program.finish(PROMPT) == []
    successor.on_task(tasks := Seen())
    successor.start()
    assert tasks.wait()[0].text == "build it"  # Well before the ack wait of a minute.


def test_exit_with_a_frozen_broker_ends_at_the_timeout_and_says_what_each_endpoint_left(run, mesh):
    def script(link):
        endpoints = [cotal_sync.connect(link, name=f"peer{n}", timeout=3) for n in range(4)]
        print("ready")
        input()
        for mesh in endpoints:
            for _ in range(20):
                mesh.futures.multicast("bulk", "x" * 200_000, timeout=600)
        print("leaving")

    program = run(script)
    program.line()
    mesh.freeze()
    program.go_on()
    program.line()
    assert program.wait(PROMPT) == 0
    eventually(lambda: len(program.complaints) == 4)
    assert sorted(line.partition(" not confirmed")[0] for line in program.complaints) == [
        f"the endpoint 'peer{number}' exited with 20 accepted send(s)" for number in range(4)
    ]


def test_exit_gives_a_send_its_whole_timeout_while_the_broker_is_away(run, wire, proxy):
    def script(link, server):
        mesh = cotal_sync.CotalEndpoint(link, name="job", servers=server)
        mesh.multicast("results", "connected")
        print("ready")
        input()
        mesh.futures.multicast("results", "last words")
        print("leaving")
        return mesh

    program = run(script, proxy.url)
    program.line()
    proxy.stall()
    program.go_on()
    program.line()
    time.sleep(3.5)  # As long as a cluster takes to elect a leader.
    proxy.resume()
    program.finish()
    assert wire.state("CHAT")["messages"] == 2


def test_exit_goes_on_flushing_each_endpoint_while_its_sends_make_progress(run, wire, proxy):
    def script(link, server):
        quick, slow = (
            cotal_sync.CotalEndpoint(link, name=name, servers=server, timeout=2.5)
            for name in ("quick", "slow")
        )
        for mesh in quick, slow:
            mesh.multicast("results", "connected", timeout=60)
        print("ready")
        input()
        sends = [
            mesh.futures.multicast("results", "x" * 20_000, timeout=60)
            for mesh in [quick] * 100 + [slow] * 115
        ]
        atexit._run_exitfuncs()
        print(sum(not send.done() for send in sends), "unsettled")

    program = run(script, proxy.url)
    program.line()
    proxy.throttle(350_000)  # So nearly 6 s, which is more than an exit gives a stalled link.
    program.go_on()
    assert program.finish() == ["0 unsettled"]
    assert wire.state("CHAT")["messages"] == 217


def test_exit_leaves_no_thread_behind(run):
    def script(link):
        mesh, handled = cotal_sync.connect(link, name="brief"), threading.Event()
        mesh.on_dm(lambda dm: handled.set(), threads=4)
        mesh.on("presence", id)
        mesh.futures.unicast(mesh.id, "x").add_done_callback(id)
        handled.wait()
        atexit._run_exitfuncs()
        print(*(thread.name for thread in threading.enumerate()))

    assert run(script).finish() == ["MainThread"]


def test_an_exit_hook_that_runs_after_the_goodbye_can_still_send(run, wire):
    def script(link):
        mesh = cotal_sync.connect(link, name="brief")
        atexit._run_exitfuncs()
        mesh.multicast("results", "after the goodbye")

    run(script).finish()
    assert wire.state("CHAT")["messages"] == 1
