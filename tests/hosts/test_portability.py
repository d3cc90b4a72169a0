"""Systems and interpreters that differ from the one that the other tests run on."""

import contextvars
import sys
import threading
import time

import pytest

from cotal_sync.testing._broker import free_port
from tests.support import MAX_WAIT, Seen

# These libraries are loaded first. They choose their code by the system, and here it needs POSIX.
WITHOUT_POSIX = """
import asyncio, os, platformdirs, select, signal, socket, subprocess, sys, time, uuid

for module in ("fcntl", "termios", "pwd", "grp", "resource", "psutil"):
    sys.modules[module] = None
for module, names in {
    os: "fork forkpty register_at_fork getuid geteuid getgid getegid fchmod chown uname sysconf "
        "killpg setsid getpgid pipe2 set_blocking O_NONBLOCK O_NOFOLLOW O_CLOEXEC O_DIRECTORY",
    select: "poll epoll POLLIN POLLOUT",
    signal: "pthread_sigmask pthread_kill SIGKILL SIGHUP SIGSTOP SIGCONT SIGALRM SIGPIPE",
    socket: "MSG_DONTWAIT TCP_KEEPIDLE TCP_USER_TIMEOUT",
    time: "clock_gettime CLOCK_BOOTTIME",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
"""

NEST_ASYNCIO = "import nest_asyncio; nest_asyncio.apply()"

WORK = """
import sys, cotal_sync

def answer(task):
    task.reply(task.text.upper())

with cotal_sync.connect(name="worker", role="shouter", servers=sys.argv[1]) as mesh:
    mesh.on_task(answer)
    print(mesh.ask_role("shouter", "hi").text, mesh.futures.multicast("news", "x").result().seq)
    mesh.reconnect()
    print(mesh.conversation("claude", id="stored").ask("q").text, mesh.health()["ok"])
"""


@pytest.mark.parametrize("scheme", ["nats", "ws"])
@pytest.mark.parametrize(
    "prelude",
    [WITHOUT_POSIX, NEST_ASYNCIO, "from cotal_sync import connect\n" + NEST_ASYNCIO],
    ids=["no POSIX names", "nest_asyncio first", "nest_asyncio after the import"],
)
def test_connecting_sending_handling_and_the_store_work(make_mesh, launch, prelude, scheme):
    port = free_port()
    mesh = make_mesh(config={"websocket": {"host": "127.0.0.1", "port": port, "no_tls": True}})
    mesh.agent("claude")
    url = f"{scheme}://localhost:{port if scheme == 'ws' else mesh.port}"
    program = launch(sys.executable, "-c", prelude + WORK, url)
    assert program.finish() == ["HI 1", "answer to: q True"]


def test_a_stop_from_a_thread_with_a_handlers_context_waits_for_the_handler(mesh):
    """On the free-threaded build, every thread that a handler starts inherits its context."""
    bob, steps = mesh.connect("bob"), Seen()

    def stop():
        bob.stop(timeout=MAX_WAIT)
        steps("stopped")

    def handle(dm):
        threading.Thread(target=contextvars.copy_context().run, args=(stop,)).start()
        time.sleep(0.2)
        steps("handled")

    bob.on_dm(handle)
    mesh.connect("alice").unicast(bob.id, "hi")
    assert steps.wait(2) == ["handled", "stopped"]
