"""A module-level endpoint in multiprocessing's children, and what may be pickled."""

import copy
import multiprocessing
import os
import pickle
import threading

import pytest

import cotal_sync
from tests.support import MAX_WAIT, eventually


def test_pool_children_use_the_endpoint_and_send_back_values_and_errors(run, echoer):
    def script(link):
        global ask, send, fail
        mesh = cotal_sync.connect(link, name="pool")

        def ask(number):
            return mesh.ask("echo", data=number).message, mesh.id, os.getpid()

        def send(text):
            return mesh.unicast("echo", text)

        def fail(size):
            mesh.unicast("echo", "x" * size)

        with multiprocessing.get_context("fork").Pool(2) as pool:
            answers = pool.map(ask, range(20), chunksize=1)
            assert [message.data for message, _, _ in answers] == list(range(20))
            children = {(id, pid) for _, id, pid in answers}
            assert len(children) == len(dict(children)) and mesh.id not in dict(children)
            assert pool.apply(send, ["hi"]).message.text == "hi"
            for call, argument in ((fail, 2**21), (send, mesh)):
                try:
                    pool.apply(call, [argument])
                except (cotal_sync.MessageTooLargeError, TypeError) as error:
                    print(getattr(error, "limit", error))
        assert mesh.ask("echo", "still fine").text == "still fine"

    limit, refusal = run(script).finish()
    assert limit == str(2**20)
    assert "an endpoint cannot be pickled" in refusal


def test_a_child_that_ends_flushes_its_sends_and_says_goodbye(run, mesh, wire):
    def script(link):
        mesh = cotal_sync.CotalEndpoint(link, name="child")

        def work():
            mesh.start()
            print(mesh.id)
            for number in range(300):
                mesh.futures.multicast("results", data=number)

        def outlive_the_target():
            mesh.start()

            def finish():
                threading.main_thread().join()
                assert mesh.health()["peer"]
                work()

            threading.Thread(target=finish).start()

        for target in (work, outlive_the_target):
            child = multiprocessing.get_context("fork").Process(target=target)
            child.start()
            child.join()
            assert child.exitcode == 0

    ids = run(script).finish()
    assert wire.state("CHAT")["messages"] == 600
    assert [wire.get("presence", id)["status"] for id in ids] == ["offline", "offline"]


def test_an_endpoint_and_a_delivery_refuse_to_be_copied_and_say_what_to_do(mesh, echoer):
    endpoint = mesh.endpoint("web")
    for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="module-level variable"):
            duplicate(endpoint)
    with pytest.raises(TypeError, match="module-level variable"):
        pickle.dumps(endpoint.unicast)
    with pytest.raises(TypeError, match=r"delivery\.message"):
        pickle.dumps(endpoint.ask("echo", "hi"))


def test_values_survive_pickling(mesh):
    endpoint = mesh.connect("web", tags=["a"], meta={"k": [1]})
    parts = [cotal_sync.TextPart("x"), cotal_sync.DataPart({"a": 1})]
    receipt = endpoint.multicast("news", "hi", data={"n": 1}, parts=parts)
    endpoint.wait_for_presence_snapshot(MAX_WAIT)
    values = [
        receipt,
        eventually(endpoint.roster),
        endpoint.channel_history("news"),
        endpoint.list_channels(),
        endpoint.join_channel("news"),
        endpoint.presence_view(),
        endpoint.card,
        endpoint.grants,
        endpoint.health(),
    ]
    for value in values:
        assert pickle.loads(pickle.dumps(value)) == value
    error = cotal_sync.NoReplyError("no answer", receipt=receipt)
    assert pickle.loads(pickle.dumps(error)).receipt == receipt


@pytest.mark.parametrize(
    "name", [name for name in cotal_sync.__all__ if name.endswith(("Error", "Warning"))]
)
def test_an_error_survives_pickling_with_its_details(name):
    error = getattr(cotal_sync, name)("it went wrong", subject="a.b", code="special")
    back = pickle.loads(pickle.dumps(error))
    assert (type(back), str(back)) == (type(error), "it went wrong")
    assert (back.subject, back.code) == ("a.b", "special")
