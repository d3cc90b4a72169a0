import contextlib
import json
import socket
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.programs import Program, script_of
from tests.support import MAX_WAIT, echo

SERVERS = {
    "gunicorn": [sys.executable, "-m", "gunicorn", "--no-control-socket", "-t", "120", "--bind"],
    "uwsgi": [sys.executable, "-c", "import pyuwsgi; pyuwsgi.run()", "--need-app", "--http-socket"],
}


@pytest.fixture
def launch(mesh, tmp_path):
    """Starts a command with the mesh's link in its environment."""
    with contextlib.ExitStack() as running:

        def launch(*command, pass_fds=(), **env):
            program = Program(command, tmp_path, {"COTAL_LINK": mesh.link} | env, pass_fds)
            return running.enter_context(contextlib.closing(program))

        yield launch


@pytest.fixture
def run(launch, mesh, tmp_path):
    """Runs a function as a script, with the mesh's link as its first argument."""

    def run(function, *args, green=False, link=mesh.link):
        script = tmp_path / f"{function.__name__}.py"
        script.write_text(script_of(function, (link, *args), green))
        return launch(sys.executable, script)

    return run


@pytest.fixture
def echoer(mesh):
    peer = mesh.endpoint("echo")
    peer.on_dm(echo)
    return peer.start()


class Site:
    def __init__(self, server, port):
        self.server = server
        self.port = port
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(self, path, form=None):
        """The status and the JSON body. With a form, it is a POST."""
        try:
            response = self._opener.open(f"http://127.0.0.1:{self.port}{path}", form, 2 * MAX_WAIT)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def get(self, path):
        status, body = self.fetch(path)
        assert status == 200, body
        return body

    def get_all(self, paths):
        """All at once."""
        with ThreadPoolExecutor(len(paths)) as pool:
            return list(pool.map(self.get, paths))


@pytest.fixture
def serve(launch):
    """Starts a web server on a socket that is already listening, so requests simply wait."""

    def serve(server, *options, **env):
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            fd = listener.fileno()
            program = launch(*SERVERS[server], f"fd://{fd}", *options, pass_fds=[fd], **env)
            return Site(program, listener.getsockname()[1])

    return serve
