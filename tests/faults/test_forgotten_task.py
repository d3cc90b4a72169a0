"""The one case in which a task is stored twice, which the checker therefore allows."""

from contextlib import closing

from tests.faults.relay import Relay
from tests.support import MAX_WAIT, Seen, eventually


def test_a_done_task_is_stored_again_if_the_broker_dies_before_its_receipt(mesh, wire, cleanup):
    link = cleanup.enter_context(closing(Relay(mesh.port)))
    sender = mesh.connect("sender", servers=link.url)
    tasks = mesh.connect("worker", role="crew").on_task(Seen())

    link.stall(replies_only=True)
    sent = sender.futures.anycast("crew", "once", timeout=3 * MAX_WAIT)
    tasks.wait()
    eventually(lambda: wire.state("TASK")["messages"] == 0)
    link.cut()
    mesh.restart()
    link.mend()

    assert sent.result().seq == 2
    eventually(lambda: wire.state("TASK")["messages"] == 0)
    # The worker remembers the id. Another worker would have run the task again.
    assert tasks.texts == ["once"]
