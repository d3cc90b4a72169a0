"""A bot on an open mesh that connects first, and gets its DM handler afterwards."""

import json
import subprocess
import sys
import time

import pytest

from cotal_sync._store import queue
from tests.support import Seen, eventually, listen, numbers
from tests.support.messaging import Gate, send_all
from tests.support.wire import envelope

BOT = """
import sys, time, cotal_sync
bot = cotal_sync.connect(sys.argv[1], name="bot", presence_ttl=1, store=":memory:")
bot.on_dm(lambda dm: (print(bot.id, flush=True), time.sleep(60)))
time.sleep(60)
"""


@pytest.mark.parametrize("handler_first", [False, True])
def test_the_next_run_gets_the_dms_of_a_bot_that_was_killed(mesh, wire, handler_first):
    sender, got = mesh.connect("sender"), Seen()
    command = [sys.executable, "-c", BOT, mesh.link]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            sender.wait_for_peer("bot")
            sender.unicast("bot", "in hand")
            old_id = first.stdout.readline().strip()
            eventually(lambda: "cotal-sync.heir" in str(wire.api("CONSUMER.LIST.DM_main")))
        finally:
            first.kill()
    send_all(sender, old_id, numbers(20))
    bot = mesh.endpoint("bot", presence_ttl=1)
    if not handler_first:
        bot.start()
    bot.on_dm(got)
    bot.start()
    assert sorted(dm.text for dm in got.wait(21)) == sorted(["in hand", *numbers(20)])
    assert {dm.sender.id for dm in got} == {sender.id}
    eventually(lambda: old_id not in str(wire.api("CONSUMER.LIST.DM_main")))


def test_the_next_run_gets_a_dm_that_leaves_no_room_for_a_header(mesh, wire):
    first, postponed, inherited = mesh.connect("bot"), Seen(), Seen()
    listen(first, "warning")
    first.on_dm(lambda dm: (dm.nak(600), postponed(dm)))
    text = "x" * (wire.nc.max_payload - len(json.dumps(envelope("", to=first.id))))
    wire.dm(first.id, text)
    postponed.wait()
    first.stop()
    second = mesh.connect("bot")
    second.on_dm(inherited)
    assert inherited.wait()[0].text == text
    assert second.health()["retries"]["reconnects"] == 0


def test_what_a_stop_leaves_goes_to_that_name_alone_and_only_once_it_has_gone(mesh):
    sender, postponed, stolen, inherited = mesh.connect("sender"), Seen(), Seen(), Seen()
    first = mesh.connect("bot")
    listen(first, "warning")
    first.on_dm(lambda dm: (dm.nak(600), postponed(dm)))
    sender.unicast(first.id, "for later")
    postponed.wait()
    mesh.connect("another").on_dm(stolen)
    mesh.connect("bot").on_dm(inherited)
    time.sleep(1.5)  # The heir has looked by now.
    assert not inherited
    first.stop()
    assert (inherited.wait()[0].text, stolen) == ("for later", [])


def test_a_stop_while_stored_dms_are_being_inherited_loses_none(mesh, tmp_path, monkeypatch):
    store, stuck, inheriting, got = tmp_path / "store.db", Gate(), Seen(), Seen()
    exchange = queue.exchange

    def exchange_slowly(store, request, deadline):
        if request.inherit:
            inheriting(request)
            time.sleep(0.5)
        return exchange(store, request, deadline)

    def connect():
        bot = mesh.connect("bot", store=store)
        listen(bot, "warning")
        return bot

    monkeypatch.setattr(queue, "exchange", exchange_slowly)
    mesh.peer("helper", "ok")
    first = connect()
    send_all(mesh.connect("sender"), first.id, numbers(500))
    first.ask("helper", "hello")  # To reach the answer, it moves the DMs to its store.
    first.on_dm(stuck)
    stuck.wait()
    first.stop(timeout=0.2)
    stuck.open()
    second = connect()
    second.on_dm(got)
    inheriting.wait()
    second.stop()
    connect().on_dm(got)
    eventually(lambda: {dm.text for dm in [*stuck, *got]} == set(numbers(500)))
