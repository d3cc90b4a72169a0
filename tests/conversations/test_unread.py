"""DMs that nobody reads, answers that nobody waits for, and answers lost with a connection."""

import os

import pytest

from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import Gate, lasting, send_all

UNREAD = int(os.environ.get("COTAL_SYNC_TEST_UNREAD", 3000))


def deliveries(wire, endpoint):
    return wire.inbox(endpoint)["delivered"]["consumer_seq"]


@on_both_meshes
@pytest.mark.parametrize("inbox", ["shared", "minted"])
def test_asks_work_behind_any_number_of_unread_dms_and_a_later_handler_gets_them_all(
    mesh, wire, store_location, inbox
):
    bob = mesh.connect("bob")
    bob.on_dm(echo)
    options = {"store": store_location} | (lasting(mesh) if inbox == "shared" else {})
    web = mesh.endpoint("web", **options)
    warnings = listen(web, "warning")
    web.ask("bob", "connect")
    send_all(bob, web.id, numbers(UNREAD))
    assert web.ask("bob", "behind them").text == "behind them"
    eventually(lambda: web.ask("bob", "?") and wire.inbox(web)["num_ack_pending"] <= 400)
    before = deliveries(wire, web)
    assert [web.ask("bob", text).text for text in numbers(100)] == numbers(100)
    each = (deliveries(wire, web) - before) / 100
    print(f"{each} deliveries for each ask, behind {UNREAD} unread DMs")
    assert each < 5
    # On a busy machine a write can outlast the 2 s that receiving gives it. It is then made again.
    codes = [each.code for each in warnings if "If that lasts" not in str(each)]
    assert codes == ["inbox-crowded"], list(map(str, warnings))
    eventually(lambda: web.health()["ok"])

    if inbox == "shared":
        web.stop()
        web = mesh.endpoint("web", **options)
    handled = web.on_dm(Seen())
    web.start()
    eventually(lambda: len(handled) >= UNREAD, 4 * MAX_WAIT)
    assert handled.texts == numbers(UNREAD)


@on_both_meshes
def test_receive_reads_the_store_and_what_it_hands_back_comes_again(mesh):
    bob, web = mesh.connect("bob"), mesh.connect("web")
    bob.on_dm(echo)
    listen(web, "warning")
    send_all(bob, web.id, numbers(1200))
    web.ask("bob", "?")
    web.receive(MAX_WAIT).nak()
    texts = []
    for dm in web.deliveries(MAX_WAIT):
        texts.append(dm.text)
        if len(texts) == 1200:
            break
    assert sorted(texts, key=int) == numbers(1200)


@on_both_meshes
def test_a_handler_that_is_far_behind_can_still_ask(mesh):
    mesh.connect("oracle").on_dm(echo)
    middle, answers = mesh.connect("middle"), Seen()
    send_all(mesh.connect("alice"), middle.id, numbers(1500))
    middle.on_dm(lambda dm: answers(middle.ask("oracle", dm.text) if dm.text < "11" else dm))
    eventually(lambda: len(answers) == 1500, 2 * MAX_WAIT)
    assert answers.texts == numbers(1500)


@on_both_meshes
def test_a_second_reply_is_kept_while_another_ask_is_open(mesh):
    mesh.connect("bob").on_dm(lambda dm: (dm.reply("first"), dm.reply("second")))
    web = mesh.connect("web")
    web.futures.ask("local.silent", "keeps an ask open")
    assert web.ask("bob", "?").text == "first"
    eventually(lambda: web.ask("bob", "pulls past it") and web.health()["ok"])
    assert web.receive(MAX_WAIT).text == "second"


@on_both_meshes
def test_answers_orphaned_by_a_stopped_worker_hold_up_no_ask(mesh):
    bob, shared, gate = mesh.connect("bob"), lasting(mesh), Gate()
    bob.on_dm(lambda dm: (gate(dm), echo(dm)))
    gone, web = mesh.endpoint("web", **shared), mesh.endpoint("web", **shared)
    listen(web, "warning")
    for text in numbers(1500):
        gone.futures.ask("bob", text)
    eventually(lambda: not gone.health()["pending_sends"] and gate)
    gone.stop()
    gate.open()
    gate.wait(1500)
    assert web.ask("bob", "mine", timeout=MAX_WAIT).text == "mine"


@on_both_meshes
def test_an_answer_that_a_sibling_moved_to_the_store_still_reaches_its_ask(mesh, wire, proxy):
    bob, shared = mesh.connect("bob"), lasting(mesh)
    cut_off, web = mesh.endpoint("web", servers=proxy.url, **shared), mesh.endpoint("web", **shared)
    listen(web, "warning"), listen(cut_off, "warning")
    ask = cut_off.futures.ask("bob", "mine")
    question = bob.receive(MAX_WAIT)
    proxy.cut(refuse=True)
    eventually(lambda: not wire.inbox(web)["num_waiting"])
    question.reply("yours"), send_all(bob, web.id, numbers(1000))
    web.futures.ask("local.silent", "keeps pulling")
    eventually(lambda: wire.is_drained(web))
    proxy.resume()
    assert ask.result(MAX_WAIT).text == "yours"


@on_both_meshes
def test_an_answer_lost_in_a_cut_comes_again_at_the_reconnect(mesh, wire, proxy):
    bob, web = mesh.connect("bob"), mesh.endpoint("web", servers=proxy.url, **lasting(mesh))
    ask = web.futures.ask("bob", "?")
    question = bob.receive(MAX_WAIT)
    eventually(lambda: wire.inbox(web)["num_waiting"])
    proxy.stall("down")
    question.reply("lost once")
    eventually(lambda: wire.inbox(web)["num_ack_pending"])
    proxy.cut()
    proxy.resume()
    assert ask.result(MAX_WAIT).text == "lost once"  # Well within the ack wait of a minute.


@pytest.mark.mesh(auth=True, ack_wait=2)
def test_a_reply_that_went_to_a_dead_process_comes_again_after_the_ack_wait(
    mesh, wire, proxy, caller
):
    go = Gate()
    agent = mesh.agent("claude", lambda turn: (turn.say("on it"), go(turn), "the answer")[-1])
    dying = caller(servers=proxy.url)
    turn = dying.conversation("claude", id="1").send("?")
    eventually(turn.replies)
    dying.futures.ask("local.silent", "keeps pulling")
    eventually(lambda: wire.inbox(dying)["num_waiting"])
    proxy.stall("down")
    go.open()
    eventually(lambda: wire.inbox(dying)["num_ack_pending"])
    proxy.cut(refuse=True)
    (turn,) = caller().conversation("claude", id="1").turns
    assert turn.result(MAX_WAIT).text == "the answer"
    assert agent.texts == ["?"]


@pytest.mark.mesh(auth=True, ack_wait=2)
def test_an_early_reply_that_a_dead_process_held_joins_its_turn(mesh, wire, proxy, caller):
    dying, go = caller(servers=proxy.url), Gate()
    dying.conversation(role="helper", id="1").send("?")
    dying.futures.ask("local.silent", "keeps pulling")
    eventually(lambda: wire.inbox(dying)["num_waiting"])
    proxy.stall("down")
    mesh.agent("claude", lambda turn: (turn.say("on it"), go(turn), "answer")[-1], role="helper")
    go.wait()
    proxy.cut(refuse=True)
    eventually(lambda: not wire.inbox(dying)["num_waiting"])
    go.open()
    (turn,) = caller().conversation(role="helper", id="1").turns
    assert turn.result(MAX_WAIT).text == "answer"
    eventually(lambda: [reply.text for reply in turn.replies()] == ["on it", "answer"])
