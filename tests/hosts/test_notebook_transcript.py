"""Turns, conversations and batches as a real ipykernel shows them."""

import contextlib
import threading
from xml.etree import ElementTree

import psutil
import pytest

from tests.support import MAX_WAIT
from tests.support.kernel import Kernel

NAME = "<i>agent & co"
MARKUP = '</div><script>alert("x")</script> <img src=x onerror=alert(1)> $x$'


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"))) as kernel:
        kernel.run("import cotal_sync")
        yield kernel


@pytest.fixture
def kernel(shared_kernel, mesh):
    """Its ``mesh`` is a peer called notebook, which ``connect()`` connects again."""
    creds = str(mesh.mint(capabilities=["spawn"]).path) if mesh.auth else None
    shared_kernel.run(f"""
def connect(**options):
    return cotal_sync.connect({mesh.link!r}, name="notebook", creds={creds!r}, **options)
mesh = connect()
""")
    yield shared_kernel
    shared_kernel.run("mesh.stop()")


@pytest.fixture
def gate(cleanup):
    """Something for a script to wait at, which ``release()`` lets it pass once."""
    gate = threading.Semaphore(0)
    cleanup.callback(gate.release, 10)
    return gate


def words(cell):
    """The pieces of text that a cell shows. Markup that was not escaped would add an element."""
    page = ElementTree.fromstring(cell.html)
    assert not {element.tag for element in page.iter()} & {"script", "img", "i", "u"}
    return [text.strip() for text in page.itertext() if text.strip()]


def test_a_turn_and_a_conversation_show_as_markdown_with_all_html_escaped(kernel, mesh, gate):
    def script(turn):
        turn.say(f"{MARKUP}\x1b[2J")
        gate.acquire(timeout=MAX_WAIT)
        turn.say(data={"tag": "<u>"})
        return "Use `merge`:\n\n| rows |\n|---|\n| **17** |"

    mesh.agent(NAME, script)
    kernel.run(f"""
chat = mesh.conversation({NAME!r}, id="<u>17")
turn = chat.send("<u>why?")
first = next(iter(turn))
""")
    remark = [NAME, f"{MARKUP}\ufffd[2J"]
    assert words(kernel.run("first")) == remark
    assert words(kernel.run("turn"))[-5:] == [
        "notebook",
        "<u>why?",
        *remark,
        "waiting for the answer",
    ]
    gate.release()
    shown = kernel.run("turn.result(); chat")
    assert "<u>17" in words(shown)[0] and '{"tag": "<u>"}' in words(shown)
    assert all(tag in shown.html for tag in ("<code>merge</code>", "<table", "<strong>17"))


def test_a_batch_shows_its_progress_failures_and_peers(kernel, mesh, gate):
    def answer(task):
        if task.data == 3:
            gate.acquire(timeout=MAX_WAIT)
        return Exception("<u>bad row") if task.data == 1 else "fine"

    mesh.peer(NAME, answer, role="scorer")
    view = kernel.run("job = mesh.batch('scorer', range(4), progress=False); view = job.live()")
    waiting = kernel.start("job.results();")
    kernel.until(lambda: "2 of 4 answered · 1 failed · live" in words(view))
    assert NAME in words(view) and "<u>bad row" in words(view)[-1] and not waiting.done
    gate.release()
    kernel.until(lambda: "3 of 4 answered · 1 failed" in words(view))
    assert words(kernel.run("job")) == words(view)


def test_a_cell_that_runs_again_stops_its_own_local_meshes(shared_kernel):
    kernel = shared_kernel
    kernel.run("from cotal_sync.testing import LocalMesh; other = LocalMesh(); endpoints = []")
    cell = """
a, b = LocalMesh(), LocalMesh()
a.agent("claude")
endpoints.append(cotal_sync.connect(a.link, name="rerun"))
assert endpoints[-1].ask("claude", "hi").text == "answer to: hi"
endpoints[-1].on("warning", lambda _: None)  # The next run takes its broker away for a moment.
print(a.pid, b.pid)
"""
    pids = [int(pid) for _ in range(2) for pid in kernel.run(cell).stdout.split()]
    assert list(map(psutil.pid_exists, pids)) == [False, False, True, True]
    kernel.run("assert endpoints[0] is endpoints[1]; endpoints[0].stop()")
    kernel.run("assert other.pid; a.stop(); b.stop(); other.stop()")


@pytest.mark.parametrize("mesh", ["open", "auth"], indirect=True)
def test_a_live_turn_shows_the_agents_work_if_it_may_and_ends_with_the_answer(kernel, mesh, gate):
    def script(turn):
        turn.write(f"[k7f3a9b2c4 done] Reading {MARKUP}")
        with turn.use_tool("Read", {"path": "<u>"}):
            turn.say("on it")
            gate.acquire(timeout=MAX_WAIT)
        return "**done**"

    mesh.agent("claude", script, events=True)
    view = kernel.run("view = mesh.conversation('claude').send('why?').live()")
    kernel.until(lambda: "on it" in words(view))
    if mesh.auth:  # The notebook's credential has no grant for events.
        assert words(view)[-1] == "waiting for the answer"
    else:
        kernel.until(lambda: words(view)[-1].startswith("Read") and "…" in words(view))
        assert f"Reading {MARKUP}" in words(view)
    gate.release()
    kernel.until(lambda: "live" not in words(view))
    assert words(view)[-4:-1] == ["on it", "claude", "done"] and "Reading" not in view.html


def test_the_turn_of_an_ask_that_timed_out_can_be_shown_live(kernel, mesh, gate):
    mesh.agent("claude", lambda turn: gate.acquire(timeout=MAX_WAIT) and "at last")
    kernel.run("mesh.roster()")  # The ask then sends in time.
    view = kernel.run("""
try:
    mesh.ask("claude", "why?", timeout=1)
except cotal_sync.NoReplyError as error:
    error.turn.live()
""")
    gate.release()
    kernel.until(lambda: "at last" in words(view))


def test_a_live_conversation_shows_later_turns_a_stream_and_a_failure(kernel, mesh, gate):
    def answer(question):
        if question.text == "second":
            question.fail("<u>no")
            return
        for token in ("void ", "text") if question.attempt == 1 else ("new ", "*text*"):
            question.progress(token)
        if question.attempt == 1:
            raise RuntimeError
        gate.acquire(timeout=MAX_WAIT)
        question.reply("the answer")

    bot = mesh.connect("bot")
    bot.on("error", lambda _: None)
    bot.on_dm(answer, backoff=0)
    view = kernel.run("chat = mesh.conversation('bot'); chat.live()")
    kernel.run("chat.send('first'); chat.send('second');")
    kernel.until(lambda: "new <em>text</em>" in view.html)
    assert "void" not in view.html and words(view)[-1] == "queued"
    gate.release()
    kernel.until(lambda: "failed" in words(view))
    assert "the answer" in words(view) and "<u>no" in words(view)[-1] and "live" in words(view)


@pytest.mark.parametrize("mesh", ["open", "auth"], indirect=True)
def test_conversations_and_agents_outlive_a_connect_that_runs_again(kernel, mesh, gate):
    mesh.manager({"helper": lambda turn: gate.acquire(timeout=MAX_WAIT) and f"re {turn.text}"})
    kernel.run("""
helper = mesh.spawn("helper")
chat = helper.conversation()
turn = chat.send("first")
""")
    for number in range(3):
        kernel.run(f"mesh = connect(description='run {number}')")
    gate.release(2)
    printed = kernel.run("print(turn.result(30).text, chat.ask('second').text); helper.despawn()")
    assert printed.stdout == "re first re second\n"
    rows = [peer for peer in mesh.endpoint("other").roster() if peer.card.description]
    assert [(peer.card.description, peer.status) for peer in rows] == [("run 2", "idle")]


def test_an_error_shows_the_cells_own_frames_and_none_of_the_librarys(kernel, mesh):
    mesh.agent("claude", lambda turn: turn.fail("rate_limit"))
    cell = kernel.start("def triage():\n    mesh.ask('claude', 'hello')\ntriage()")
    kernel.until(lambda: cell.done)
    assert cell.error.startswith("PeerFailedError") and "rate_limit" in cell.traceback
    assert "triage" in cell.traceback and ".py" not in cell.traceback
    assert cell.traceback.count("\n") < 20
