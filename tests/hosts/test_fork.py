"""What a forked child may and may not do with its parent's endpoint."""

import ctypes
import faulthandler
import gc
import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from cotal_sync._runtime import process
from tests.support import MAX_WAIT, Seen, eventually


def test_a_child_starts_afresh_and_leaves_the_parents_connection_alone(run, echoer, proxy, wire):
    def script(link, server):
        mesh = cotal_sync.connect(link, name="parent", servers=server)
        print(parent_id := mesh.id)
        if os.fork() == 0:
            assert mesh.health()["state"] == "idle"
            assert mesh.ask("echo", "from the child").text == "from the child"
            assert not mesh.health()["peer"]
            print(mesh.id)
            mesh.stop()
            del mesh
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0
        if os.fork() == 0:
            sys.exit()  # With the exit hooks, and without having touched the endpoint.
        assert os.wait()[1] == 0
        assert mesh.ask("echo", "from the parent").text == "from the parent"
        assert (mesh.id, mesh.health()["retries"]["reconnects"]) == (parent_id, 0)
        print("done")
        input()

    program = run(script, proxy.url)
    parent, child, _ = program.line(), program.line(), program.line()
    assert parent != child
    assert proxy.connections == 2
    assert not [f for f in proxy.sent if f.connection == 0 and child.encode() in f.line + f.body]
    assert {row.connection for row in proxy.published("$KV.cotal_presence")} == {0}
    assert not [row for row in proxy.published("$KV.cotal_presence") if b"offline" in row.body]
    assert wire.get("presence", child) is None
    program.go_on()
    program.finish()


@pytest.mark.parametrize("green", [False, True], ids=["threads", "gevent"])
def test_what_was_under_way_at_the_fork_stays_the_parents(run, mesh, green):
    def script(link):
        mesh = cotal_sync.connect(link, name="parent")
        delivery = mesh.receive()
        future = mesh.futures.ask("slow", "well?")
        called = threading.Event()
        future.add_done_callback(lambda _: (print("called back"), called.set()))
        if os.fork() == 0:
            assert future.done()
            assert future.exception().code == "inherited"
            for use in (delivery.ack, delivery.nak, lambda: delivery.reply("no")):
                try:
                    use()
                except cotal_sync.InheritedError:
                    print("refused")
            sys.exit()
        assert os.waitpid(-1, 0)[1] == 0
        delivery.reply("the child has gone")
        print(called.wait() and future.result().text)

    slow = mesh.connect("slow")
    slow.on_dm(seen := Seen())
    program = run(script, green=green)
    slow.wait_for_peer("parent", timeout=MAX_WAIT)
    slow.unicast("parent", "hold this")
    question, _ = seen.wait(2)
    question.reply("at last")
    assert program.finish() == [*["refused"] * 3, "called back", "at last"]
    assert seen.texts == ["well?", "the child has gone"]


def test_a_given_actor_is_kept_and_a_child_may_become_a_peer(run, echoer):
    def script(link):
        mesh = cotal_sync.CotalEndpoint(link, name="web", actor="fixed")
        mesh.on_dm(lambda dm: dm.reply(data=os.getpid()))
        mesh.start().stop()
        if (child := os.fork()) == 0:
            mesh.start()
            print(mesh.id, os.getpid())
            input()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0

    program = run(script)
    peer_id, pid = program.line().split()
    assert peer_id == "local.fixed"
    assert echoer.ask(peer_id, "who?").data == int(pid)
    program.go_on()
    program.finish()


def test_a_fork_that_skips_pythons_hooks_is_noticed_by_many_threads_at_once(run, echoer, proxy):
    def script(link, server):
        quiet = {"watch_presence": False, "watch_channels": False, "servers": server}
        mesh = cotal_sync.CotalEndpoint(link, name="web", **quiet)

        class SlowToReset:
            resets = 0

            def _after_fork(self):
                time.sleep(0.2)  # So that the other threads arrive in the middle of it.
                self.resets += 1

        process.reset_on_fork(slow := SlowToReset())
        mesh.multicast("news", "before")
        parent_id = mesh.id
        # A raw fork copies the GIL as it is, so no thread may be waiting for it.
        still, resume = os.pipe()
        mesh._sessions.running().post(os.read, still, 1)
        time.sleep(1)
        if ctypes.PyDLL(None).fork() == 0:
            together = threading.Barrier(8)

            def ask(number):
                together.wait()
                assert mesh.health()["ok"] and slow.resets == 1
                return mesh.ask("echo", data=number).data, mesh.id

            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(ask, range(8))) == [(n, mesh.id) for n in range(8)]
            assert mesh.id != parent_id
            os._exit(0)
        os.write(resume, b"!")
        assert os.wait()[1] == 0
        assert mesh.ask("echo", "after").text == "after"
        return mesh

    run(script, proxy.url).finish()
    assert proxy.connections == 2


def test_a_living_child_does_not_keep_a_dead_parents_connection_open(run, mesh, wire):
    def script(link):
        mesh = cotal_sync.connect(link, name="parent", channels=["news"])
        if os.fork() == 0:
            print("forked")
            input()
            print("still here")
            os._exit(0)
        time.sleep(60)
        return mesh

    def has_a_listener():
        # Without a subscriber, and only then, the broker answers a request with a 503.
        wire.publish(listening, b"{}", reply="probe")
        return not refusals

    refusals = wire.subscribe("probe")
    program = run(script)
    assert program.line() == "forked"
    watches = wire.consumers("KV_cotal_presence")
    listening = watches[0]["config"]["deliver_subject"]
    assert has_a_listener()
    program.signal(signal.SIGKILL)
    eventually(lambda: not has_a_listener())
    program.go_on()
    assert program.line() == "still here"


def test_a_handler_that_forks_does_not_run_the_parents_queue_in_the_child(run, mesh):
    def script(link):
        mesh = cotal_sync.CotalEndpoint(link, name="forker")

        @mesh.on_channel("jobs")
        def handle(post):
            print(post.text)
            if post.text == "fork":
                while mesh.health()["queue_depth"] < 2:
                    time.sleep(0.01)
                if os.fork() == 0:
                    return  # Its one thread ends when it finds no work, and the process with it.
                os.wait()
            elif post.text == "stop":
                mesh.stop()

        mesh.serve_forever()

    program, sender = run(script), mesh.connect("sender")
    sender.wait_for_peer("forker", timeout=MAX_WAIT)
    texts = ["fork", "queued", "stop"]
    for text in texts:
        sender.multicast("jobs", text)
    assert program.finish() == texts


def test_forking_often_while_threads_send_hangs_no_child_and_spares_the_parent(run, wire):
    def script(link):
        mesh = cotal_sync.connect(link, name="parent")
        forking, receipts = True, []

        def send(blocking):
            for _ in range(5000):
                sent = (mesh if blocking else mesh.futures).multicast("load", "parent")
                receipts.append(sent if blocking else sent.result())
                mesh.set_activity("sending")
                if not forking:
                    return
                time.sleep(0.005)

        with ThreadPoolExecutor(2) as pool:
            senders = [pool.submit(send, blocking) for blocking in (True, False)]
            for _ in range(60):
                if (child := os.fork()) == 0:
                    faulthandler.dump_traceback_later(60, exit=True)
                    mesh.multicast("load", "child", timeout=30)
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
            forking = False
        assert [sender.result() for sender in senders] == [None, None]
        assert not any(receipt.duplicate for receipt in receipts)
        print(json.dumps([len(receipts), mesh.health()["retries"]]))

    posts = wire.subscribe("cotal.main.chat.>")
    sent, retries = json.loads(run(script).finish(timeout=150)[0])
    assert not any(retries.values())
    messages = [json.loads(post.data) for post in posts.wait(sent + 60)]
    assert len({message["id"] for message in messages}) == len(messages) == sent + 60
    assert len({message["from"]["id"] for message in messages}) == 61
