"""A running endpoint adopts creds that were minted again, with a new key or lifecycle."""

import itertools
import threading
import time
from concurrent.futures import wait
from functools import partial

import pytest

from cotal_sync._engine import succession
from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.connection import credentials
from cotal_sync._engine.presence import resolver
from cotal_sync._nats.scope import poll
from cotal_sync._session.manager import SessionManager
from cotal_sync._turns import verdicts
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    CredentialExpiredError,
    NoReplyError,
    PeerFailedError,
)
from cotal_sync.testing import Minted
from tests.conversations.scripts import Paused
from tests.conversations.scripts import texts as texts_of
from tests.support import MAX_WAIT, Seen, echo, eventually, listen
from tests.support.channels import receive_until
from tests.support.logins import logins, make_due

pytestmark = pytest.mark.mesh(auth=True)

RIGHTS = {"read": [">"], "post": [">"]}


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr(credentials, "_WATCH_INTERVAL", 0.1)
    monkeypatch.setattr(succession, "_SETTLE_TIME", 0.3)


def mint_again(mesh, creds, *, same_key=False, **rights):
    """Overwrite the file, as ``cotal auth mint`` does. ``--identity`` keeps the key."""
    if not same_key:
        fresh = mesh.mint(**RIGHTS | rights)
        fresh.path = fresh.path.replace(creds.path)
        return fresh
    holder = mesh._provision("agent", "local", creds.key.public, **RIGHTS | rights)
    fresh = Minted(mesh._authority, creds.key, holder, creds.path)
    fresh.renew()
    return fresh


def live_rows(onlooker, name):
    rows = [row for row in onlooker.roster() if row.card.name == name and row.status != "offline"]
    return [(row.lifecycle_uid, row.status) for row in rows]


def is_retired(endpoint):
    return not endpoint._sessions.replaced


def is_drained(endpoint):
    return endpoint._sessions.running().waits_for is None


def before_the_switch(monkeypatch, action):
    """Run an action once the successor has started, and before the endpoint's calls go to it."""
    switch = SessionManager.switch_to_successor
    monkeypatch.setattr(SessionManager, "switch_to_successor", lambda *a: (action(), switch(*a)))


@pytest.mark.parametrize("ending", ["drain", "stop"])
def test_posts_keep_their_order_whichever_session_gets_each_first(mesh, monkeypatch, ending):
    mesh.set_channel("news", delivery_class="live")
    creds = mesh.mint(**RIGHTS)
    copies, posts, go = Seen(), Seen(), threading.Event()
    accept = ChannelDispatcher.accept
    monkeypatch.setattr(ChannelDispatcher, "accept", lambda *copy: copies(copy))
    pause = partial(poll, go.is_set, time.monotonic() + MAX_WAIT)
    monkeypatch.setattr(succession.HandOver, "_repeat_channel_changes", lambda *_: pause())
    desk = mesh.endpoint("desk", creds=creds)
    desk.on_channel("news", posts)
    adopted = listen(desk, "creds-adopted")
    old = desk.start().id
    new = mint_again(mesh, creds).id
    adopted.wait()
    ann = mesh.connect("ann")
    for text in "abc":
        ann.multicast("news", text)
    by_session = {
        (copy[0]._ctx.identity.id, copy[1]["parts"][0]["text"]): copy for copy in copies.wait(6)
    }
    session = desk._sessions.running()
    # The old session never gets the last.
    for arrival in [(new, "a"), (old, "a"), (old, "b"), (new, "b"), (new, "c")]:
        session.read(partial(accept, *by_session[arrival]))
    posts.wait(2)
    if ending == "stop":
        desk._sessions._request_stop(MAX_WAIT)
    go.set()
    posts.wait(3)
    desk.stop()
    assert posts.texts == ["a", "b", "c"]


def test_posts_that_no_receive_has_come_for_carry_over(mesh):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds, channels=["news"])
    adopted = listen(desk, "creds-adopted")
    desk.start()
    ann = mesh.connect("ann")
    ann.multicast("news", "before")
    eventually(lambda: desk.health()["unclaimed"])
    mint_again(mesh, creds)
    adopted.wait()
    ann.multicast("news", "during")
    eventually(lambda: is_retired(desk))
    ann.multicast("news", "end")
    assert [post.text for post in receive_until(desk, "end")] == ["before", "during"]


def test_a_stop_in_the_midst_of_it_handles_the_posts_whose_copies_only_the_old_creds_read(mesh):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    posts, go = Seen(), threading.Event()
    desk.on_channel("news", lambda post: (go.wait(MAX_WAIT), posts(post)))
    adopted = listen(desk, "creds-adopted")
    old = desk.start()._sessions.running()
    ann = mesh.connect("ann")
    for text in "abc":
        ann.multicast("news", text)
    copies = old.engine.posts.durable_posts.consumer.leases
    eventually(lambda: len(copies.held) == 3)
    mint_again(mesh, creds)
    adopted.wait()
    desk._sessions._request_stop(MAX_WAIT)
    eventually(lambda: old.lifecycle.draining)
    go.set()
    desk.stop()
    assert posts.texts == ["a", "b", "c"]


def test_a_post_whose_handler_outlives_the_old_session_is_not_run_again(mesh, wire, monkeypatch):
    creds = mesh.mint(**RIGHTS)
    posts, switch, finish = Seen(), threading.Event(), threading.Event()
    pause = partial(poll, switch.is_set, time.monotonic() + MAX_WAIT)
    monkeypatch.setattr(succession.HandOver, "_repeat_channel_changes", lambda *_: pause())
    desk = mesh.endpoint("desk", creds=creds)
    desk.on_channel("news", lambda post: (posts(post), finish.wait(MAX_WAIT)))
    adopted, _ = listen(desk, "creds-adopted"), listen(desk, "warning")
    old = desk.start()._sessions.running()
    mint_again(mesh, creds)
    adopted.wait()
    assert desk.join_channel("news").durable
    mesh.stop_daemon()  # The post comes live to both sessions, and its durable copy comes later.
    wire.post("news", "slow")
    posts.wait()
    switch.set()
    eventually(lambda: old.engine.posts.is_replaced)
    old.runner.begin_stop(0)  # As when the hand-over fails. Otherwise it waits for the handler.
    eventually(lambda: is_retired(desk))
    mesh.start_daemon()
    eventually(lambda: wire.inbox(desk, "DLV")["delivered"]["consumer_seq"])
    finish.set()
    eventually(lambda: wire.is_drained(desk, "DLV"))
    assert posts.texts == ["slow"]


@pytest.mark.parametrize("same_key", [False, True])
def test_under_traffic_the_old_inbox_comes_first_and_nothing_is_lost_or_repeated(mesh, same_key):
    creds = mesh.mint(role="critic", **RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    dms, posts, tapped, go = Seen(), Seen(), Seen(), threading.Event()
    desk.on_dm(lambda dm: (go.wait(MAX_WAIT), dms(dm)))
    desk.on_channel("news", posts, replay=True)
    desk.on_task(echo)
    warnings, adopted = listen(desk, "warning"), listen(desk, "creds-adopted")
    connections = listen(desk, "connection")
    desk.start().join_channel("extra")
    desk.set_status("working")
    tap = desk.tap(lambda _, post: tapped(post), channel="alerts")
    ann = mesh.connect("ann")
    texts = []

    def send():
        texts.append(str(len(texts)))
        ann.unicast("desk", texts[-1])
        ann.multicast("news", texts[-1])
        time.sleep(0.01)

    for _ in range(20):
        send()
    fresh = mint_again(mesh, creds, same_key=same_key, role="critic")
    for _ in itertools.takewhile(lambda _: not adopted, range(3000)):
        send()
    for _ in range(20):
        send()
    assert (desk.id, list(dms)) == (fresh.id, [])
    go.set()
    eventually(lambda: is_retired(desk) and min(len(dms), len(posts)) >= len(texts))

    assert ann.ask_role("critic", "work").sender.id == desk.id == fresh.id
    eventually(lambda: live_rows(ann, "desk") == [(fresh.lifecycle_uid, "working")])
    assert desk.joined_channels() == ["extra", "news"]
    ann.multicast("alerts", "still tapped")
    assert tapped.wait()[0].text == "still tapped"
    tap.close()
    assert [event.connected for event in connections] == [True] and desk.health()["ok"]
    desk.stop()
    assert (dms.texts, posts.texts, list(warnings)) == (texts, texts, [])


def test_a_question_that_is_open_gets_its_answer_and_later_ones_use_the_new_id(mesh):
    creds = mesh.mint(**RIGHTS)
    web = mesh.endpoint("web", creds=creds)
    adopted = listen(web, "creds-adopted")
    bob = mesh.connect("bob")
    slow = web.futures.ask("bob", "slow", timeout=MAX_WAIT * 2)
    first = bob.receive(MAX_WAIT)
    fresh = mint_again(mesh, creds)
    adopted.wait()
    quick = web.futures.ask("bob", "quick")
    second = bob.receive(MAX_WAIT)
    assert (first.sender.id, second.sender.id) == (creds.id, fresh.id)
    second.reply("two")
    assert quick.result().text == "two"
    eventually(lambda: is_drained(web))
    first.reply("one")
    assert slow.result().text == "one"
    eventually(lambda: is_retired(web))


def test_a_loop_over_deliveries_and_serve_forever_go_on(mesh, background):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    adopted = listen(desk, "creds-adopted")
    serving = background(desk.serve_forever)
    ann = mesh.connect("ann")
    ann.wait_for_peer("desk")
    for text in ("one", "two", "three"):
        ann.unicast("desk", text)
    got = []
    for delivery in desk.deliveries(MAX_WAIT):
        got.append(delivery.text)
        if got == ["one"]:
            fresh = mint_again(mesh, creds)
            adopted.wait()
            ann.unicast(fresh.id, "four")
        if len(got) == 4:
            break
    assert got == ["one", "two", "three", "four"]
    eventually(lambda: is_retired(desk))
    assert not serving.done()
    desk.stop()
    serving.result(MAX_WAIT)


@pytest.mark.parametrize("same_key", [False, True])
@pytest.mark.parametrize("store", ["store.db", ":memory:"])
def test_a_program_that_receives_now_and_then_misses_nothing(
    mesh, monkeypatch, tmp_path, store, same_key
):
    monkeypatch.chdir(tmp_path)
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds, store=store)
    adopted = listen(desk, "creds-adopted")
    ann = mesh.endpoint("ann")
    ann.unicast(creds.id, "first")
    desk.receive(MAX_WAIT).ack()
    texts = [str(number) for number in range(50)]
    for text in texts[:-1]:
        ann.unicast(creds.id, text)
    fresh = mint_again(mesh, creds, same_key=same_key)
    adopted.wait()
    ann.unicast(fresh.id, texts[-1])
    eventually(lambda: is_retired(desk))
    assert [delivery.text for delivery in desk.deliveries(1.5)] == texts


@pytest.mark.parametrize("by_name", [True, False])
def test_an_ask_and_a_turn_take_the_answers_that_come_from_the_new_id(mesh, by_name):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds)
    ann = mesh.connect("ann")
    ann.unicast("desk", "first")
    desk.receive(MAX_WAIT).ack()
    target = "desk" if by_name else creds.id
    asking = ann.futures.ask(target, "question", timeout=MAX_WAIT)
    turn = ann.conversation(target).send("another")
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id and is_retired(desk))
    desk.receive(MAX_WAIT).reply("answer")
    assert (asking.result().text, asking.result().sender.id) == ("answer", fresh.id)
    with desk.receive(MAX_WAIT) as question:
        question.progress("on it")
        question.reply("second answer")
    assert [(reply.text, reply.sender.id) for reply in turn] == [
        ("on it", fresh.id),
        ("second answer", fresh.id),
    ]


def test_a_namesake_of_a_live_peer_cannot_answer_for_it(mesh):
    desk = mesh.connect("desk")
    namesake = mesh.connect("desk", creds=mesh.mint(**RIGHTS))
    ann = mesh.connect("ann")
    strays = ann.on_dm(Seen())
    asking = ann.futures.ask(desk.id, "question", timeout=MAX_WAIT * 2)
    turn = ann.conversation(desk.id).send("another")
    questions = [desk.receive(MAX_WAIT), desk.receive(MAX_WAIT)]
    for question in questions:
        namesake.unicast(ann.id, "forged", reply_to=question.id, context_id=question.context_id)
    assert [dm.text for dm in strays.wait(2)] == ["forged", "forged"]
    for question in questions:
        question.reply("real")
    assert (asking.result().text, turn.result().text) == ("real", "real")


def test_a_caller_that_never_receives_leaves_the_old_inbox_to_its_siblings(mesh):
    creds = mesh.mint(**RIGHTS)
    sibling = mesh.endpoint("desk", creds=creds.text, store=":memory:")
    web = mesh.endpoint("web", creds=creds)
    web.unicast(creds.id, "for the sibling")
    fresh = mint_again(mesh, creds)
    eventually(lambda: web.id == fresh.id and is_retired(web))
    assert sibling.receive(MAX_WAIT).text == "for the sibling"


def test_a_retry_from_the_old_inbox_waits_its_turn_behind_a_new_dm(mesh, monkeypatch):
    monkeypatch.setattr(succession, "_STALL_TIMEOUT", 0.2)
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    steps = []
    go = threading.Event()

    @desk.on_dm(backoff=4)
    def handle(dm):
        steps.append(dm.text)
        if steps == ["old"]:
            raise OSError("not yet")
        if dm.text == "new":
            go.wait(MAX_WAIT * 2)
            steps.append("new done")

    listen(desk.start(), "error")
    ann = mesh.endpoint("ann")
    ann.unicast(creds.id, "old")
    eventually(lambda: steps)
    ann.unicast(mint_again(mesh, creds).id, "new")
    eventually(lambda: len(steps) > 1 and is_retired(desk))
    go.set()
    eventually(lambda: len(steps) == 4)
    # On a slow machine the retry may be due before the old inbox is given up.
    assert steps in (["old", "new", "new done", "old"], ["old", "old", "new", "new done"])


def test_a_name_and_channels_that_change_while_the_successor_starts_are_kept(mesh, monkeypatch):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds, channels=["before"])

    def change():
        desk.set_name("front")
        desk.join_channel("after")
        desk.leave_channel("before")

    before_the_switch(monkeypatch, change)
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id and is_retired(desk))
    assert desk.multicast("news", "hi").message.sender.name == "front"
    assert desk.joined_channels() == ["after"]


@pytest.mark.parametrize("same_key", [False, True])
def test_a_successor_that_fails_late_gives_the_roster_row_back(mesh, monkeypatch, same_key):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds)
    desk.on_dm(echo)
    warnings = listen(desk, "warning")

    def fail():
        raise CotalError("a late failure")

    before_the_switch(monkeypatch, fail)
    mint_again(mesh, creds, same_key=same_key)
    warnings.wait_for_code("renewal-failed")
    ann = mesh.connect("ann")
    eventually(lambda: live_rows(ann, "desk") == [(creds.lifecycle_uid, "idle")])
    assert ann.ask("desk", "hi").sender.id == creds.id


def test_a_second_mint_waits_for_the_first_and_a_running_task_is_done_once(mesh):
    creds = mesh.mint(role="critic", **RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    dms = Seen()
    tasks = Seen()
    go = threading.Event()
    desk.on_dm(dms)
    desk.on_task(lambda task: (tasks(task), go.wait(MAX_WAIT), task.reply("done")))
    adopted = listen(desk.start(), "creds-adopted")
    ann = mesh.connect("ann")
    working = ann.futures.ask_role("critic", "work")
    tasks.wait()
    second = mint_again(mesh, creds, role="critic")
    adopted.wait()
    ann.unicast(second.id, "second")
    third = mint_again(mesh, creds, role="critic")
    ann.unicast(third.id, "third")
    go.set()
    assert working.result(MAX_WAIT).text == "done"
    eventually(lambda: desk.id == third.id and is_retired(desk) and len(dms) == 2)
    assert (dms.texts, tasks.texts) == (["second", "third"], ["work"])


@pytest.mark.parametrize(
    ("fault", "remedy"), [({"ttl": -10}, "--no-expiry"), ({"provision": False}, "--provision")]
)
def test_a_caller_whose_first_creds_never_worked_takes_the_next(mesh, fault, remedy):
    creds = mesh.mint(**RIGHTS | fault)
    web = mesh.endpoint("web", creds=creds)
    with pytest.raises(CotalError, match=remedy):
        web.receive(MAX_WAIT)
    fresh = mint_again(mesh, creds)
    eventually(lambda: web.id == fresh.id)
    assert web.multicast("news", "hi").message.sender.id == fresh.id


def test_a_stop_in_the_middle_ends_both_identities(mesh):
    creds = mesh.mint(**RIGHTS)
    web = mesh.connect("web", creds=creds)
    adopted = listen(web, "creds-adopted")
    mesh.peer("mute")
    asking = web.futures.ask("mute", "?", timeout=600)
    old = web._sessions.running()
    mint_again(mesh, creds)
    adopted.wait()
    web.stop()
    assert old.closed.is_set and asking.exception(MAX_WAIT).code == "endpoint-stopped"
    with pytest.raises(CotalTimeoutError):
        mesh.endpoint("ann").wait_for_peer("web", timeout=1)


@pytest.mark.parametrize(
    ("rights", "cause"),
    [({"provision": False}, "--provision"), ({"role": None}, "role"), ({"read": []}, "news")],
)
def test_creds_that_would_not_do_are_reported_and_the_old_ones_stay(mesh, rights, cause):
    creds = mesh.mint(role="critic", **RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    desk.on_task(echo)
    desk.on_channel("news", print)
    warnings = listen(desk.start(), "warning")
    mint_again(mesh, creds, **{"role": "critic"} | rights)
    assert cause in str(warnings.wait_for_code("renewal-failed"))
    ann = mesh.connect("ann")
    assert ann.ask_role("critic", "work").sender.id == ann.wait_for_peer("desk").card.id == creds.id
    fresh = mint_again(mesh, creds, role="critic")
    eventually(lambda: desk.id == fresh.id and desk.health()["ok"])


def test_each_mint_that_would_not_do_is_reported_and_is_not_tried_at_every_look(mesh, proxy):
    creds = mesh.mint(ttl=86400, **RIGHTS)
    web = mesh.connect("web", creds=creds, servers=proxy.url)
    warnings = listen(web, "warning")
    make_due(web)
    warnings.wait()
    mint_again(mesh, creds, provision=False)
    assert "inbox" in str(warnings.wait(2)[1])
    time.sleep(1)
    assert (len(logins(proxy)), len(warnings)) == (2, 2)


def test_a_file_that_is_gone_does_no_harm_before_the_creds_are_due(mesh):
    creds = mesh.mint(**RIGHTS)
    web = mesh.connect("web", creds=creds)
    warnings = listen(web, "warning")
    creds.path.write_text("half written")
    time.sleep(0.5)
    fresh = mint_again(mesh, creds)
    eventually(lambda: web.id == fresh.id)
    assert list(warnings) == []


@pytest.mark.parametrize("given", ["path", "text"])
def test_an_expiry_is_announced_ahead_with_its_remedy(mesh, given):
    creds = mesh.mint(ttl=86400)
    web = mesh.connect("web", creds=creds if given == "path" else creds.text)
    warnings = listen(web, "warning")
    make_due(web)
    (warning,) = warnings.wait()
    assert "expire at 20" in str(warning) and "--no-expiry" in str(warning)


@pytest.mark.violates_permissions
def test_an_endpoint_whose_creds_have_expired_comes_back_with_new_ones(mesh):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    desk.on_dm(echo)
    errors, warnings = listen(desk, "error"), listen(desk, "warning")
    creds.renew(3)
    desk.start()
    errors.wait_for_code("credential-expired")
    with pytest.raises(CredentialExpiredError, match="--no-expiry"):
        desk.multicast("news", "hi")
    fresh = mint_again(mesh, creds)
    warnings.wait_for_code("old-inbox-left")
    assert mesh.connect("ann").ask(fresh.id, "hi").text == "hi"
    assert desk.health()["ok"]


def test_conversations_go_on_across_it_with_an_open_turn_and_a_queued_one(mesh):
    go = threading.Event()

    def script(turn):
        turn.reply("on it")
        if turn.text == "open":
            go.wait(MAX_WAIT)
        turn.say(f"answer to {turn.text}")

    mesh.agent("claude", script)
    creds = mesh.mint(**RIGHTS)
    web = mesh.endpoint("web", creds=creds)
    chat = web.conversation("claude", id="ticket")
    chat.ask("done")
    running = chat.send("open")
    queued = chat.send("queued")
    asking = web.futures.ask("claude", "asked")
    eventually(running.replies)
    fresh = mint_again(mesh, creds)
    eventually(lambda: web.id == fresh.id and is_drained(web))
    go.set()
    assert running.result(MAX_WAIT).text == "answer to open"
    assert queued.result(MAX_WAIT).text == "answer to queued"
    assert asking.result(MAX_WAIT).text == "answer to asked"
    eventually(lambda: is_retired(web))
    assert chat.ask("later").text == "answer to later"
    elsewhere = mesh.endpoint("sibling", creds=fresh.text).conversation("claude", id="ticket")
    assert [len(turn.replies()) for turn in elsewhere.turns] == [2, 2, 2, 2]


@pytest.mark.parametrize("running", [True, False])
def test_failed_messages_stay_with_the_endpoint_and_with_no_other(mesh, running):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.endpoint("desk", creds=creds)
    desk.on_dm(lambda dm: dm.fail("not now"))
    failures = listen(desk.start(), "failed")
    mesh.endpoint("ann").unicast("desk", "order")
    failures.wait()
    if not running:
        desk.stop()
    fresh = mint_again(mesh, creds)
    if not running:
        desk = mesh.connect("desk", creds=fresh)
    eventually(lambda: desk.id == fresh.id)
    (failed,) = desk.failed()
    assert mesh.endpoint("desk", creds=mesh.mint()).failed() == []
    assert (failed.message.text, failed.retry(Seen())) == ("order", True)


@pytest.mark.parametrize("same_key", [False, True])
def test_a_mint_between_two_runs_is_reported_once(mesh, tmp_path, same_key):
    creds = mesh.mint(**RIGHTS)

    def run():
        desk = mesh.endpoint("desk", creds=str(creds.path), store=tmp_path / "store.db")
        warnings = listen(desk, "warning")
        failures = listen(desk, "failed")
        desk.on_dm(lambda dm: dm.fail("not now"))
        desk.start().unicast(desk.id, "order")
        failures.wait()
        desk.stop()
        return warnings.codes

    assert [run(), run()] == [[], []]
    mint_again(mesh, creds, same_key=same_key)
    assert [run(), run()] == [["old-inbox-left"], []]


def test_a_name_that_has_only_old_ids_waits_for_its_new_one(mesh, monkeypatch):
    monkeypatch.setattr(resolver, "_NEW_ID_WAIT", MAX_WAIT)
    ann = mesh.connect("ann")
    for _ in range(2):
        mesh.connect("desk").stop()
    eventually(lambda: len(ann.roster()) == 3 and not live_rows(ann, "desk"))
    sending = ann.futures.unicast("desk", "hi", timeout=MAX_WAIT)
    assert not wait([sending], 0.5).done
    desk = mesh.connect("desk")
    assert sending.result(MAX_WAIT).message.to == desk.id


def is_idle(onlooker, name):
    return onlooker.wait_for_peer(name).status == "idle"


@pytest.mark.parametrize("same_key", [False, True])
@pytest.mark.parametrize("marks", [False, True])
def test_an_answer_in_an_unreadable_inbox_is_asked_for_again_or_fails_its_turn(
    mesh, monkeypatch, tmp_path, same_key, marks
):
    monkeypatch.setattr(verdicts, "_STRANDED_AFTER", 0.5)
    monkeypatch.setattr(verdicts, "REMIND_AFTER", 1)
    mesh.agent("claude", script := Paused())
    creds = mesh.mint(**RIGHTS)
    options = {"creds": str(creds.path), "store": tmp_path / "store.db"}
    web = mesh.endpoint("web", **options)
    turn = web.conversation("claude", id="1", marks=marks).send("q")
    eventually(turn.replies)
    web.stop()
    script.began.wait()
    onlooker = mesh.endpoint("onlooker")
    script.go.set()
    eventually(lambda: is_idle(onlooker, "claude"))
    mint_again(mesh, creds, same_key=same_key)
    chat = mesh.endpoint("web", **options).conversation("claude", id="1", marks=marks)
    if marks:
        assert chat.turns[0].result(MAX_WAIT).text == "answer to: q"
    else:
        with pytest.raises(PeerFailedError, match="minted again"):
            chat.turns[0].result(MAX_WAIT)
        assert texts_of(chat.turns[0].replies()) == ["on it"]
    assert chat.ask("again", timeout=MAX_WAIT).text == "answer to: again"


@pytest.mark.parametrize("same_key", [False, True])
def test_a_new_process_gets_the_answer_that_an_older_one_fetches(mesh, tmp_path, same_key):
    mesh.agent("claude", script := Paused())
    creds = mesh.mint(**RIGHTS)
    options = {"creds": str(creds.path), "store": tmp_path / "store.db"}
    older = mesh.endpoint("web", **options)
    eventually(older.conversation("claude", id="1").send("q").replies)
    mint_again(mesh, creds, same_key=same_key)
    (turn,) = mesh.endpoint("web", **options).conversation("claude", id="1").turns
    script.go.set()
    assert turn.result(MAX_WAIT).text == "answer to: q"
    eventually(lambda: is_retired(older))


def test_a_peer_that_has_yet_to_read_its_first_dm_loses_none(mesh, monkeypatch):
    monkeypatch.setattr(succession, "_STALL_TIMEOUT", 1)
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds)
    mesh.endpoint("ann").unicast(creds.id, "early")
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id and is_retired(desk))
    assert desk.receive(MAX_WAIT).text == "early"


def test_an_ask_to_an_old_id_names_the_new_one(mesh):
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds)
    ann = mesh.connect("ann")
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id and is_retired(desk))
    with pytest.raises(NoReplyError, match=f"its name now belongs to {fresh.id}"):
        ann.ask(creds.id, "?", timeout=1)


@pytest.mark.parametrize("until", [None, lambda reply: reply.text == "final"])
def test_an_answer_that_was_stored_before_a_mint_ends_its_turn(
    mesh, wire, monkeypatch, tmp_path, until
):
    monkeypatch.setattr(verdicts, "_STRANDED_AFTER", 0.5)
    bob = mesh.connect("bob")
    creds = mesh.mint(**RIGHTS)
    options = {"creds": str(creds.path), "store": tmp_path / "store.db"}
    web = mesh.connect("web", **options)
    web.on_dm(Seen())
    web.conversation("bob", id="1", until=until).send("q")
    answer = bob.receive(MAX_WAIT).reply("final")
    eventually(lambda: wire.inbox(web)["ack_floor"]["stream_seq"] == answer.seq)
    web.stop()
    mint_again(mesh, creds)
    (turn,) = mesh.endpoint("web", **options).conversation("bob", id="1", until=until).turns
    assert turn.result(MAX_WAIT).text == "final"


@pytest.mark.parametrize("same_key", [False, True])
def test_a_slow_handler_holds_up_no_turn(mesh, monkeypatch, tmp_path, same_key):
    monkeypatch.setattr(verdicts, "_STRANDED_AFTER", 5)
    finish, release, began = threading.Event(), threading.Event(), Seen()

    def answer_and_go_on(turn):
        turn.say("the answer")
        finish.wait(MAX_WAIT)

    def handle_slowly(dm):
        began(dm)
        release.wait(2 * MAX_WAIT)

    mesh.agent("claude", answer_and_go_on)
    creds = mesh.mint(**RIGHTS)
    options = {"creds": str(creds.path), "store": tmp_path / "store.db"}
    web = mesh.connect("web", **options)
    adopted = listen(web, "creds-adopted")
    web.on_dm(handle_slowly)
    eventually(web.conversation("claude", id="1").send("q").replies)
    mesh.endpoint("ann").unicast(creds.id, "slow")
    began.wait()
    mint_again(mesh, creds, same_key=same_key)
    adopted.wait()
    finish.set()
    (turn,) = mesh.endpoint("web", **options).conversation("claude", id="1").turns
    try:
        assert turn.result(MAX_WAIT).text == "the answer"
    finally:
        release.set()


def test_a_turn_outlives_two_mints(mesh):
    bob = mesh.connect("bob")
    creds = mesh.mint(**RIGHTS)
    web = mesh.connect("web", creds=creds)
    turn = web.conversation("bob").send("q")
    question = bob.receive(MAX_WAIT)
    for _ in range(2):
        fresh = mint_again(mesh, creds)
        eventually(lambda fresh=fresh: web.id == fresh.id)
    eventually(lambda: is_drained(web))
    time.sleep(1)  # A session with nothing to stay for would have left by now.
    question.reply("final")
    assert turn.result(MAX_WAIT).text == "final"
    eventually(lambda: is_retired(web))


def test_a_peer_that_never_reads_leaves_the_old_inbox_to_a_sibling_that_does(mesh, monkeypatch):
    monkeypatch.setattr(succession, "_STALL_TIMEOUT", 1)
    creds = mesh.mint(**RIGHTS)
    silent = mesh.connect("desk", creds=creds, store=":memory:")
    reader = mesh.connect("desk", creds=creds)
    dms = Seen()

    @reader.on_dm
    def handle_slowly(dm):
        time.sleep(0.06)
        dms(dm)

    ann = mesh.endpoint("ann")
    for number in range(80):
        ann.unicast(creds.id, str(number))
    fresh = mint_again(mesh, creds)
    eventually(lambda: silent.id == fresh.id and is_retired(silent))
    assert dms.wait(80) and dms.texts == [str(number) for number in range(80)]


def test_dms_that_an_ask_handed_back_are_not_taken_to_be_a_siblings(mesh, wire, monkeypatch):
    monkeypatch.setattr(succession, "_STALL_TIMEOUT", 1)
    creds = mesh.mint(**RIGHTS)
    desk = mesh.connect("desk", creds=creds)
    mesh.connect("ann").on_dm(echo)
    wire.dm(creds.id, "unread")
    desk.ask("ann", "q")
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id and is_retired(desk))
    assert desk.receive(MAX_WAIT).text == "unread"


@pytest.mark.parametrize("reason", ["it begins to read", "the old creds will expire"])
def test_a_sibling_that_died_with_a_dm_is_not_waited_for(mesh, wire, monkeypatch, reason):
    monkeypatch.setattr(succession, "_STALL_TIMEOUT", 1)
    will_expire = reason == "the old creds will expire"
    creds = mesh.mint(**RIGHTS, ttl=55 if will_expire else None)
    desk = mesh.connect("desk", creds=creds)
    wire.dm(creds.id, "taken by the sibling")
    wire.dm(creds.id, "unread")
    taken = wire.subscribe("_INBOX.sibling")
    old_inbox = f"DM_main.{wire.inbox(desk)['name']}"
    wire.publish(f"$JS.API.CONSUMER.MSG.NEXT.{old_inbox}", b"1", reply="_INBOX.sibling")
    taken.wait()
    fresh = mint_again(mesh, creds)
    eventually(lambda: desk.id == fresh.id)
    eventually(lambda: is_drained(desk))
    if will_expire:
        eventually(lambda: not wire.api(f"CONSUMER.INFO.{old_inbox}")["num_pending"])
    assert desk.receive(MAX_WAIT).text == "unread"
