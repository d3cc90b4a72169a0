"""The two support desks in docs/examples, on gunicorn, with stand-in agents."""

import contextlib
import http.client
import json
import re
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import psutil
import pytest

from tests.hosts.programs import EXAMPLES, ROOT
from tests.support import MAX_WAIT, eventually, on_both_meshes

DESK = EXAMPLES / "support_desk"
DJANGO_DESK = EXAMPLES / "django_desk"
MARKUP = "<script>alert(1)</script>\r\n\r\nevent: end\ndata: {}\n\nid: 999999\n\u2028é"


class Browser:
    """As much of a browser as the desk needs, including an EventSource."""

    def __init__(self, port):
        self._port = port

    @contextlib.contextmanager
    def request(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=2 * MAX_WAIT)
        with contextlib.closing(connection):
            connection.request(method, path, body, dict(headers))
            with connection.getresponse() as response:
                response.client_port = connection.sock and connection.sock.getsockname()[1]
                yield response

    def get(self, path):
        with self.request("GET", path) as response:
            return response.status, response.read().decode()

    def new_form(self):
        """A function that submits a fresh form, and gives the status and the next page."""
        with self.request("GET", "/") as response:
            path, html = response.getheader("Location"), response.read().decode()
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        if path:
            with self.request("GET", path) as response:
                html = response.read().decode()
                headers["Cookie"] = response.getheader("Set-Cookie").partition(";")[0]
        path = path or re.search(r'action="(.*?)"', html)[1]
        hidden = dict(re.findall(r'type="hidden" name="(.*?)" value="(.*?)"', html))

        def submit(question):
            body = urlencode(hidden | {"question": question})
            with self.request("POST", path, body, headers) as response:
                return response.status, response.getheader("Location")

        return submit

    def open_ticket(self, question):
        status, page = self.new_form()(question)
        assert status in (302, 303)
        return page

    def events(self, page):
        """Each event's name, its data and the local port that it came to, up to the last."""
        headers = {}
        for _ in range(20):
            with (
                contextlib.suppress(ConnectionError, http.client.HTTPException),
                self.request("GET", f"{page}/events", headers=headers) as response,
            ):
                assert response.status == 200
                assert response.getheader("Content-Type").startswith("text/event-stream")
                for fields in _read_events(response):
                    if "id" in fields:
                        headers["Last-Event-ID"] = fields["id"]
                    yield fields["event"], json.loads(fields["data"]), response.client_port
                    if fields["event"] == "end":
                        return
        pytest.fail("the ticket never ended")


def _read_events(response):
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\r\n").partition(": ")
        if name:
            fields[name] = value
        elif "data" in fields:
            yield fields
            fields = {}


def transcript(events):
    """The replies' texts, and then how the ticket ended."""
    return [data.get("text") or data["state"] for name, data, _ in events if name != "waiting"]


class Desk:
    """An example's servers. The web app is running, and the worker is not yet."""

    def __init__(self, serve, launch, app, worker, env):
        self.start_worker = lambda: launch(sys.executable, *worker, **env)
        self.site = serve("gunicorn", "--workers=2", "--threads=8", app, **env)
        self.browser = Browser(self.site.port)

    def worker_serving(self, client_port):
        (worker,) = [
            worker
            for worker in psutil.Process(self.site.server.pid).children()
            if any(each.raddr[1:] == (client_port,) for each in worker.net_connections())
        ]
        return worker


@pytest.fixture
def start_desk(serve, launch, mesh):
    env = {"PYTHONPATH": f"{ROOT}:{DESK}"}
    if mesh.auth:
        env["COTAL_CREDS"] = mesh.mint(post=["resolved", "escalated"]).path
    return lambda **more: Desk(serve, launch, "web:app", [DESK / "worker.py"], env | more)


def stop_quietly(*programs):
    for program in programs:
        program.signal(signal.SIGTERM)
    for program in programs:
        assert program.wait() == 0
        assert "Traceback" not in program.stderr


def posts_by_page(staff, count):
    posts = [post.message for post in staff.wait(count, timeout=2 * MAX_WAIT)]
    return {
        f"/tickets/{post.data['ticket']}": (post.channel, post.data["question"], post.text)
        for post in posts
    }


@on_both_meshes
def test_each_page_gets_its_own_replies_once_although_a_web_worker_is_killed(mesh, start_desk):
    killed = threading.Event()

    def script(turn):
        turn.say(f"on it: {turn.text}")
        killed.wait(4 * MAX_WAIT)
        turn.say(MARKUP)
        return f"answer: {turn.text}"

    def expected(question):
        return [f"on it: {question}", MARKUP, f"answer: {question}", "done"]

    agents = [mesh.agent(name, script, role="support") for name in ("first", "second")]
    staff = mesh.peer("staff", channels=["resolved", "escalated"])
    desk = start_desk()
    ticket_worker = desk.start_worker()
    staff.endpoint.wait_for_peer("desk", timeout=2 * MAX_WAIT)
    browser = desk.browser
    questions = [f"question {number}" for number in range(6)]

    # No agent has finished a turn yet, so no request waits for one.
    pages = [browser.open_ticket(questions[0])]
    with ThreadPoolExecutor(len(questions)) as pool:
        try:
            pages += pool.map(browser.open_ticket, questions[1:])
            others = [pool.submit(transcript, browser.events(page)) for page in pages[1:]]
            watched = browser.events(pages[0])
            first = next(event for event in watched if event[0] == "reply")
            worker = desk.worker_serving(first[2])
            worker.kill()
            eventually(lambda: not worker.is_running())
        finally:
            killed.set()
        shown = [transcript([first, *watched]), *(other.result() for other in others)]

    assert shown == [expected(question) for question in questions]
    assert sorted(text for agent in agents for text in agent.texts) == questions
    assert transcript(browser.events(pages[0])) == expected(questions[0])

    assert posts_by_page(staff, len(pages)) == {
        page: ("resolved", question, f"answer: {question}")
        for page, question in zip(pages, questions, strict=True)
    }
    stop_quietly(desk.site.server, ticket_worker)


def play_agent(turn):
    """It always fails on one ticket, and goes idle on another until a colleague has answered."""
    turn.say("on it")
    if turn.text == "too hard":
        turn.fail("rate_limit")
    if turn.text == "refund":
        turn.defer()
        threading.Timer(0.5, turn.finish, ["answer: refund"]).start()
        return None
    return f"answer: {turn.text}"


def add_agents(mesh):
    """Three agents, so that no retry has to wait for an agent that is resting."""
    return [mesh.agent(name, play_agent, role="support") for name in "abc"]


def questions_to(agents):
    return sorted(text for agent in agents for text in agent.texts)


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("store_location", ["postgres"], indirect=True)
def test_tickets_are_resolved_or_escalated_with_no_page_open(store_location, mesh, start_desk):
    agents = add_agents(mesh)
    staff = mesh.peer("staff", channels=["resolved", "escalated"])
    desk = start_desk(COTAL_SYNC_STORE=store_location)
    desk.start_worker()
    staff.endpoint.wait_for_peer("desk", timeout=2 * MAX_WAIT)
    submit = desk.browser.new_form()
    (_, easy), (_, again), (_, refund) = map(submit, ["easy", "easy", "refund"])
    assert again == easy != refund
    hard = desk.browser.open_ticket("too hard")

    posts = posts_by_page(staff, 3)
    assert posts[easy] == ("resolved", "easy", "answer: easy")
    assert posts[refund] == ("resolved", "refund", "answer: refund")
    assert posts[hard][:2] == ("escalated", "too hard")
    assert "rate_limit" in posts[hard][2]
    assert transcript(desk.browser.events(hard)) == ["on it"] * 3 + ["failed"]
    assert questions_to(agents) == ["easy", "refund"] + ["too hard"] * 3


def test_the_command_lines_stand_in_answers_and_bad_requests_are_refused(launch, start_desk):
    up = launch(sys.executable, "-m", "cotal_sync", "up", "--agent", "stand-in:support")
    browser = start_desk(COTAL_LINK=up.line()).browser

    page = browser.open_ticket("<b>help</b>")
    assert "<dd>&lt;b&gt;help&lt;/b&gt;</dd>" in browser.get(page)[1]
    assert transcript(browser.events(page)) == ["on it", "answer to: <b>help</b>", "done"]

    missing = "/tickets/00000000-0000-4000-8000-000000000000"
    assert browser.get(missing)[0] == 404
    assert transcript(browser.events(missing)) == ["unknown"]
    assert browser.new_form()(" \r\n")[0] == 400
    stop_quietly(up)


def test_the_django_desk_writes_every_outcome_to_its_own_table(mesh, serve, launch, tmp_path):
    def sql(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "tickets.sqlite3")) as db, db:
            return db.execute(statement).fetchall()

    def outcomes():
        rows = sql("SELECT question, state, answer FROM tickets_ticket")
        return all(row[1] != "open" for row in rows) and {row[0]: row[1:] for row in rows}

    env = {"PYTHONPATH": f"{ROOT}:{DJANGO_DESK}", "SECRET_KEY": "for this test"}
    manage = DJANGO_DESK / "manage.py"
    launch(sys.executable, manage, "migrate", **env).finish()
    agents = add_agents(mesh)
    desk = Desk(serve, launch, "wsgi", [manage, "follow_tickets"], env)
    browser = desk.browser

    # Before the worker's first run, one turn ends, and one ticket is saved and never sent.
    early = browser.open_ticket("<b>early</b>")
    assert "Your ticket is open" in browser.get(early)[1]
    onlooker = mesh.endpoint("django-desk", store=None)
    onlooker.conversation(role="support", id=early.rpartition("/")[2]).turns[0].result(MAX_WAIT)
    sql(f"INSERT INTO tickets_ticket VALUES ('{'a' * 32}', 'unsent', 'open', '', '')")
    worker = desk.start_worker()
    eventually(outcomes, 2 * MAX_WAIT)
    assert "<p>answer: &lt;b&gt;early&lt;/b&gt;</p>" in browser.get(early)[1]

    submit = browser.new_form()
    assert submit("refund") == submit("refund")
    assert submit(" ") == (200, None)
    hard = browser.open_ticket("too hard")
    assert eventually(outcomes, 2 * MAX_WAIT) == {
        "<b>early</b>": ("resolved", "answer: <b>early</b>"),
        "unsent": ("resolved", "answer: unsent"),
        "refund": ("resolved", "answer: refund"),
        "too hard": ("escalated", ""),
    }
    assert "rate_limit" in sql("SELECT max(error) FROM tickets_ticket")[0][0]
    assert "Your ticket is escalated" in browser.get(hard)[1]
    assert questions_to(agents) == ["<b>early</b>", "refund", *["too hard"] * 3, "unsent"]
    stop_quietly(desk.site.server, worker)
