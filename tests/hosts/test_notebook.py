"""Cells in a real ipykernel. One kernel serves them all, so each test stops its endpoint."""

import contextlib
import re
import textwrap
from pathlib import Path

import pytest

from tests.support import MAX_WAIT, eventually
from tests.support.kernel import Kernel

README = Path(__file__).parents[2] / "README.md"

HELPERS = """
import asyncio, threading, time
import cotal_sync

def our_threads(prefix="cotal-"):
    return sum(thread.name.startswith(prefix) for thread in threading.enumerate())

def wait_for(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"))) as kernel:
        kernel.run(HELPERS)
        yield kernel


@pytest.fixture
def kernel(shared_kernel, mesh):
    """Its ``mesh`` is a peer called notebook."""
    shared_kernel.run(f"""
def connect(**options):
    endpoint = cotal_sync.connect({mesh.link!r}, name="notebook", timeout=30, **options)
    endpoint.on("warning", lambda _: None)  # An outage would be logged under any cell.
    return endpoint
mesh = connect(creds={str(mesh.mint("observer").path) if mesh.auth else None!r})
""")
    yield shared_kernel
    shared_kernel.run("mesh.stop(); wait_for(lambda: not our_threads())")


def test_the_readmes_example_runs_as_it_is_and_inside_asyncio_run(shared_kernel):
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.DOTALL)[1]
    assert "It went out on Monday." in shared_kernel.run(example).stdout

    # The kernel's own thread runs a loop already, so asyncio.run needs another.
    wrapped = f"async def main():\n{textwrap.indent(example, '    ')}\n"
    assert "It went out on Monday." in shared_kernel.run(f"{wrapped}\nawait main()").stdout
    in_run = "await asyncio.to_thread(asyncio.run, main())"
    assert "It went out on Monday." in shared_kernel.run(in_run).stdout


def test_cells_run_twenty_times_leave_one_endpoint_and_one_handler(kernel, mesh, wire):
    handler = "@mesh.on_dm\ndef answer(dm):\n    dm.reply('version {}')"
    for turn in range(20):
        kernel.run("mesh = connect()")
        kernel.run(handler.format(turn))
    for turn in range(20, 40):
        kernel.run(handler.format(turn))

    alice = mesh.endpoint("alice")
    online = [peer.card.name for peer in alice.roster() if peer.status != "offline"]
    assert online == ["notebook"]
    assert alice.ask("notebook", "which?").text == "version 39"
    assert kernel.run("mesh").html.count("answer") == 1
    kernel.run("wait_for(lambda: our_threads('cotal-loop') == our_threads('cotal-handler') == 1)")
    kernel.run("mesh.stop()")
    assert len(wire.stored("DM")) == 2


def test_an_interrupt_ends_an_ask_and_leaves_the_endpoint_usable(kernel, mesh):
    bob = mesh.peer("bob", [None, "still here"])
    asking = kernel.start("mesh.ask('bob', 'first', timeout=600)")
    bob.wait(timeout=MAX_WAIT)
    kernel.interrupt()
    kernel.until(lambda: asking.done)
    assert asking.error.startswith("KeyboardInterrupt")
    assert kernel.run("print(mesh.ask('bob', 'second').text)").stdout == "still here\n"


def test_reads_show_as_tables(kernel, mesh):
    mesh.connect("<b>alice").multicast("general", "<script>")
    kernel.run("mesh.wait_for_peer('<b>alice')")
    assert "&lt;b&gt;alice" in kernel.run("mesh.roster()").html
    assert "&lt;script&gt;" in kernel.run("mesh.channel_history('general')").html
    assert ">general<" in kernel.run("mesh.list_channels()").html
    assert "peer, connected" in kernel.run("mesh").html


@pytest.mark.parametrize("mesh", ["open", "auth"], indirect=True)
def test_live_displays_update_in_place_while_another_cell_runs(kernel, mesh, tmp_path):
    alice = mesh.connect("alice")
    alice.multicast("team.a", "from before")
    roster = kernel.run("mesh.live_roster()")
    feed = kernel.run("feed = mesh.live_channel('team.>', limit=3)")
    assert "from before" in feed.html and "live" in roster.html

    flag = tmp_path / "go on"
    busy = kernel.start(
        f"%%capture\nimport os\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.02)"
    )
    alice.set_status("working", "<i>typing")
    alice.multicast("elsewhere", "not for the feed")
    alice.multicast("team.b", "<img src=x>")
    kernel.until(lambda: "&lt;i&gt;typing" in roster.html and "&lt;img" in feed.html)
    assert not busy.done and "not for" not in feed.html
    assert feed.html.count("from before") == 1
    flag.touch()

    again, updates = kernel.run("feed"), feed.updates
    for receipt in [alice.futures.multicast("team.a", f"post {n}.") for n in range(500)]:
        receipt.result()
    kernel.until(lambda: "post 499." in feed.html and "post 499." in again.html)
    assert re.findall(r"post (\d+)\.", feed.html) == ["497", "498", "499"]
    assert feed.updates - updates < 100


def test_a_live_channel_takes_nothing_from_the_application(kernel, mesh):
    kernel.run("mesh.join_channel('general');")
    feed = kernel.run("mesh.live_channel('>')")
    alice = mesh.connect("alice")
    alice.multicast("general", "joined")
    alice.multicast("random", "not joined")
    kernel.until(lambda: "not joined" in feed.html)
    printed = kernel.run("print(mesh.receive(30).text, mesh.joined_channels())").stdout
    assert printed == "joined ['general']\n"


def test_a_live_channel_shows_each_earlier_post_that_has_no_id(kernel, wire):
    for text in ("first post", "second post"):
        wire.post("general", text, id="", ts=1790000000000)
    feed = kernel.run("mesh.live_channel('general')")
    assert "first post" in feed.html and "second post" in feed.html


def test_an_outage_shows_as_stale_and_the_feed_catches_up(kernel, mesh, proxy):
    kernel.run(f"mesh.stop(); mesh = connect(servers={proxy.url!r})")
    alice = mesh.connect("alice")
    alice.multicast("general", "before")
    roster, feed = kernel.run("mesh.live_roster()"), kernel.run("mesh.live_channel('general')")
    kernel.until(lambda: "alice" in roster.html)
    proxy.cut(refuse=True)
    kernel.until(lambda: "stale" in roster.html and "stale" in feed.html)
    assert "alice" in roster.html and "before" in feed.html
    assert "live" not in roster.html + feed.html

    alice.multicast("general", "during")
    proxy.resume()
    kernel.until(lambda: "during" in feed.html and "stale" not in roster.html + feed.html)
    assert feed.html.count("before") == 1
    kernel.run("mesh.stop()")


def test_a_stalled_link_shows_as_stale_before_the_connection_is_given_up(kernel, proxy):
    kernel.run(f"mesh.stop(); mesh = connect(servers={proxy.url!r}, presence_ttl=1)")
    feed = kernel.run("mesh.live_channel('general')")
    proxy.stall("down")
    kernel.until(lambda: "stale" in feed.html)
    assert proxy.connections == 1
    proxy.resume()
    kernel.until(lambda: "live" in feed.html)
    kernel.run("mesh.stop()")


def test_a_display_ends_with_a_rerun_a_close_or_the_endpoint(kernel, proxy):
    kernel.run(f"mesh.stop(); mesh = connect(servers={proxy.url!r})")
    cells = [kernel.run("view = mesh.live_channel('general')") for _ in range(5)]
    roster = kernel.run("roster = mesh.live_roster()")
    kernel.run("wait_for(lambda: our_threads('cotal-live') == 2)")
    assert ["no longer live" in cell.html for cell in cells] == [True] * 4 + [False]

    kernel.run("view.close(); assert view.closed; wait_for(lambda: our_threads('cotal-live') == 1)")
    assert "no longer live: closed" in cells[-1].html
    taps = {f.line.split()[-1] for f in proxy.sent if f.op == "SUB" and ".chat." in f.subject}
    assert len(taps) == 5
    eventually(lambda: taps <= {f.line.split()[1] for f in proxy.sent if f.op == "UNSUB"})

    kernel.run("mesh.stop(); wait_for(lambda: roster.closed and not our_threads())")
    assert "no longer live: endpoint stopped" in roster.html


@pytest.mark.mesh(auth=True)
def test_a_display_outlives_a_change_of_creds(kernel, mesh):
    creds = mesh.mint()
    kernel.run(f"mesh.stop(); mesh = connect(creds={str(creds.path)!r}); first_id = mesh.id")
    roster = kernel.run("roster = mesh.live_roster()")
    mesh.mint().path.replace(creds.path)
    kernel.run("wait_for(lambda: mesh.id != first_id and not mesh._sessions.replaced)")
    mesh.connect("newcomer")
    kernel.until(lambda: "newcomer" in roster.html)
    kernel.run("mesh.stop(); wait_for(lambda: roster.closed)")


def test_only_a_cell_that_runs_again_replaces_its_handlers(kernel, mesh):
    kernel.run("""
class Sink(list):
    def handle(self, post): self.append(post.text)
a, b, c, d = Sink(), Sink(), [], []
""")
    kernel.run("mesh.on_channel('news', a.handle)")
    kernel.run("mesh.on_channel('news', b.handle)")
    for _ in range(3):
        kernel.run(
            "for box in c, d: mesh.on_channel('news', lambda p, box=box: box.append(p.text))"
        )
    alice = mesh.endpoint("alice")
    alice.multicast("news", "1")
    alice.multicast("news", "2")
    kernel.run("wait_for(lambda: a == b == c == d == ['1', '2'])")


def test_a_connect_that_fails_leaves_the_earlier_endpoint_running(kernel, mesh):
    kernel.run("mesh.on_dm(lambda dm: dm.reply('still here'))")
    failing = kernel.start("connect(tls=True)")
    kernel.until(lambda: failing.done)
    assert failing.error.startswith("TlsError")
    assert mesh.endpoint("alice").ask("notebook", "?").text == "still here"


@pytest.mark.parametrize(
    ("code", "option"),
    [
        ("cotal_sync.connect(heart", "heartbeat_interval="),
        ("cotal_sync.CotalEndpoint(sent", "sentinel_creds="),
        ("mesh.on_dm(max_h", "max_hold="),
        ("mesh.on_channel('a', thr", "threads="),
    ],
)
def test_the_completer_offers_the_options(kernel, code, option):
    assert option in kernel.complete(code)
