"""The manual's ``py`` blocks, each run with the surroundings that its page takes for granted."""

import contextlib
import importlib.util
import json
import os
import signal
import ssl
import subprocess
import sys

import pytest

from tests.support import MAX_WAIT, Seen
from tests.support.cluster import Cluster
from tests.support.home import make_home
from tests.support.kernel import Kernel
from tests.support.postgres import missing
from tests.support.tls import Certificates
from tests.test_docs import DOCS, MANUALS, PAGES, blocks, run

COUNTS = {
    "clusters.md": 1,
    "connecting.md": 1,
    "notebooks.md": 1,
    "real-mesh.md": 2,
    "services.md": 1,
    "streamlit-and-pyinstaller.md": 1,
    "workers.md": 1,
}
SAY_HELLO = "print(mesh.ask('reviewer', 'hello').text)\nmesh.stop()\n"


def fragment(page, index=0, hosts=None):
    """A page's block, with this test's brokers in place of its example hosts."""
    code = blocks((DOCS / page).read_text(), "py")[index]
    for example, local in (hosts or {}).items():
        code = code.replace(example, local)
    assert "example.com" not in code
    return code


def test_every_fragment_has_a_test_here():
    counts = {page.name: len(blocks(page.read_text(), "py")) for page in PAGES}
    assert {name: count for name, count in counts.items() if count} == COUNTS


def test_the_last_releases_fragments_are_among_those_that_are_run():
    for name, text in MANUALS["0.2.0"].items():
        for old in blocks(text, "py"):
            assert any(old in new for new in blocks(MANUALS["current"][name], "py")), name


def test_connecting_to_a_cluster(tmp_path):
    with Cluster(auth=True) as cluster:
        cluster.peer("reviewer", "hi")
        first, second, _ = cluster.urls
        code = fragment(
            "clusters.md", hosts={"nats1.example.com": first, "nats2.example.com": second}
        )
        program = f"import cotal_sync\npath = {str(cluster.mint().path)!r}\n{code}{SAY_HELLO}"
        assert run(tmp_path, program) == "hi\n"


def test_connecting_with_a_private_authority(make_mesh, tmp_path):
    certificates = Certificates(tmp_path)
    (authority,) = certificates.context.get_ca_certs(binary_form=True)
    (tmp_path / "ca.pem").write_text(ssl.DER_cert_to_PEM_cert(authority))
    mesh = make_mesh(config={"tls": certificates.config})
    mesh.connect("reviewer", tls=certificates.context).on_dm(lambda dm: dm.reply("hi"))
    code = fragment("connecting.md", hosts={"mesh.example.com": f"127.0.0.1:{mesh.port}"})
    assert run(tmp_path, f"import ssl, cotal_sync\n{code}{SAY_HELLO}") == "hi\n"


@pytest.mark.mesh(auth=True)
def test_connecting_from_another_machine(mesh, tmp_path):
    mesh.peer("reviewer", "hi")
    program = f"import cotal_sync\n{fragment('real-mesh.md', 0)}{SAY_HELLO}"
    variables = {"COTAL_SERVERS": mesh.url, "COTAL_CREDS": str(mesh.mint().path)}
    assert run(tmp_path, program, **variables) == "hi\n"


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions  # A bearer tries to delete its watches as it stops.
def test_connecting_as_a_signed_in_user(mesh, tmp_path, monkeypatch):
    project = make_home(tmp_path, monkeypatch).up(mesh)
    bearer = mesh.bearer()
    (project / "sentinel.creds").write_text(bearer.sentinel_creds)
    reviewer = mesh.peer("reviewer", "hi")
    program = (
        f"import cotal_sync\nget_bearer = lambda: {bearer()!r}\n{fragment('real-mesh.md', 1)}"
        f"print(mesh.ask({reviewer.id!r}, 'hello').text)\nmesh.stop()\n"
    )
    assert run(project, program) == "hi\n"


def test_the_live_displays(mesh, tmp_path):
    with contextlib.closing(Kernel(tmp_path)) as kernel:
        kernel.run(f"import cotal_sync\nmesh = cotal_sync.connect({mesh.link!r}, name='notebook')")
        mesh.agent("claude")
        kernel.run("chat = mesh.conversation('claude')")
        cell = kernel.run(fragment("notebooks.md"))
        mesh.connect("alice").multicast("team.backend", "Deploy at noon")
        turn, roster, feed = cell.shown
        kernel.until(lambda: "answer to:" in turn["text/html"])
        kernel.until(lambda: "alice" in roster["text/html"] and "at noon" in feed["text/html"])
        kernel.run("mesh.stop()")


def test_the_handler_of_a_served_command():
    call = json.dumps({"command": "refund", "args": {"order": 17}})
    command = [sys.executable, "-c", fragment("services.md")]
    answer = subprocess.check_output(command, input=call, text=True, timeout=MAX_WAIT)
    assert json.loads(answer) == {"refunded": 17}


def test_the_dashboard(mesh, tmp_path):
    if not importlib.util.find_spec("streamlit"):
        missing("install streamlit, which is in the dev extra")
    mesh.peer("reviewer", "looks safe")
    script = tmp_path / "dashboard.py"
    script.write_text(fragment("streamlit-and-pyinstaller.md"))
    visit = (
        "from streamlit.testing.v1 import AppTest\n"
        f"page = AppTest.from_file({str(script)!r}, default_timeout={MAX_WAIT})\n"
        "page.run().chat_input[0].set_value('Is it safe?').run()\n"
        "print(list(page.dataframe[0].value['name']), page.text[0].value)\n"
    )
    variables = {"COTAL_LINK": mesh.link, "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "false"}
    shown = subprocess.check_output(
        [sys.executable, "-c", visit], env=os.environ | variables, text=True, timeout=120
    )
    assert shown == "['reviewer'] looks safe\n"


def test_a_worker_that_is_stopped_hands_its_task_on(mesh, cleanup):
    program = (
        "import time, cotal_sync\n"
        f"worker = cotal_sync.CotalEndpoint({mesh.link!r}, name='worker', role='indexer')\n"
        "pages_left = range\n"
        "def index(page): print(page, flush=True); time.sleep(0.1)\n"
    ) + fragment("workers.md")
    worker = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    cleanup.enter_context(worker)
    cleanup.callback(worker.kill)
    mesh.connect("web").anycast("indexer", data=600)
    assert worker.stdout.readline() == "0\n"
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(15) == 0  # Well within its grace.
    tasks = mesh.connect("successor", role="indexer").on_task(Seen())
    assert tasks.wait()[0].data == 600
