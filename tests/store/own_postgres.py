"""A PostgreSQL server for one test, which may stop it."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile

from cotal_sync.testing._broker import free_port
from tests.support.postgres import missing


class Server:
    def __init__(self, programs, folder, settings):
        self._settings = " ".join(f"-c {name}={value}" for name, value in settings.items())
        self._programs, self._folder, self._port = programs, folder, free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"

    def create(self):
        self._run("initdb", "--username=postgres", "--auth=trust", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync=off {self._settings}"
        self._run("pg_ctl", "start", "--wait", f"--log={self._folder}/log", "-o", options)

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: nothing more is written."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def log(self):
        with open(f"{self._folder}/log", encoding="utf-8") as file:
            return file.read()

    def _run(self, program, *arguments):
        command = [f"{self._programs}/{program}", *arguments, "-D", f"{self._folder}/data"]
        user = "postgres" if os.getuid() == 0 else None  # It refuses to run as root.
        subprocess.run(command, check=True, user=user, cwd="/", stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def own_postgres(**settings):
    installed = glob.glob("/usr/lib/postgresql/*/bin")
    if not (installed and os.environ.get("COTAL_SYNC_TEST_POSTGRES")):
        missing("install Debian's postgresql, and set COTAL_SYNC_TEST_POSTGRES")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if os.getuid() == 0:
            shutil.chown(folder, "postgres")
        server = Server(max(installed), folder, settings)
        server.create()
        server.start()
        try:
            yield server
        finally:
            if os.path.exists(f"{folder}/data/postmaster.pid"):
                server.stop()
