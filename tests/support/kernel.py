"""A real ipykernel, and as much of a notebook's front end as the tests need."""

import os
import queue
import sys
import time

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support import MAX_WAIT


class _Manager(KernelManager):
    # This interpreter, whatever kernels the machine has installed.
    kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )


class Cell:
    """One run of a cell. ``shown`` holds each display and result, as a front end shows it now."""

    def __init__(self):
        self.stdout = ""
        self.stderr = ""
        self.error = None
        self.traceback = ""
        self.shown = []
        self.updates = 0
        self.done = False

    @property
    def html(self):
        (data,) = self.shown
        return data["text/html"]


class Kernel:
    """An ipykernel process, and a client that runs cells in it."""

    def __init__(self, folder):
        self._manager = _Manager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
        # A kernel that several tests share starts before their fixtures hide the developer's store.
        own = dict.fromkeys(("IPYTHONDIR", "XDG_STATE_HOME", "COTAL_HOME"), str(folder))
        inherited = {key: value for key, value in os.environ.items() if key != "COTAL_SYNC_STORE"}
        self._manager.start_kernel(env=inherited | own, cwd=folder)
        self._client = self._manager.client()
        self._client.start_channels(hb=False)
        self._client.wait_for_ready(MAX_WAIT * 2)
        self._cells = {}
        self._displays = {}
        self._unanswered = None

    def _await_reply(self):
        # ipykernel 7 hangs if a request lands just as it sends a reply (ipython/ipykernel#1554).
        while self._unanswered:
            reply = self._client.get_shell_msg(timeout=MAX_WAIT * 2)
            if reply["parent_header"]["msg_id"] == self._unanswered:
                self._unanswered = None

    def complete(self, code):
        self._await_reply()
        return self._client.complete(code, reply=True, timeout=MAX_WAIT * 2)["content"]["matches"]

    def start(self, code):
        self._await_reply()
        # By default a kernel drops the requests that reach it just after a cell has raised.
        self._unanswered = self._client.execute(code, stop_on_error=False)
        cell = self._cells[self._unanswered] = Cell()
        return cell

    def run(self, code):
        cell = self.start(code)
        self.until(lambda: cell.done)
        assert (cell.error, cell.stderr) == (None, ""), cell.error or cell.stderr
        return cell

    def interrupt(self):
        self._manager.interrupt_kernel()

    def until(self, check):
        deadline = time.monotonic() + MAX_WAIT * 2
        while not check():
            assert time.monotonic() < deadline, "the notebook never showed it"
            try:
                self._apply(self._client.get_iopub_msg(timeout=0.1))
            except queue.Empty:
                continue

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def _apply(self, message):
        kind = message["msg_type"]
        content = message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id"), Cell())
        display_id = content.get("transient", {}).get("display_id")
        if kind == "stream":
            setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
        elif kind == "error":
            cell.error = f"{content['ename']}: {content['evalue']}"
            cell.traceback = "\n".join(content["traceback"])
        elif kind in ("display_data", "execute_result"):
            cell.shown.append(content["data"])
            self._displays.setdefault(display_id, []).append((cell, content["data"]))
        elif kind == "update_display_data":
            for owner, data in self._displays[display_id]:
                data.update(content["data"])
                owner.updates += 1
        elif kind == "status" and content["execution_state"] == "idle":
            cell.done = True
