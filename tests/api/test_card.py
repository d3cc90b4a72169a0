import json
import subprocess
import sys
import uuid

from cotal_sync._config.card import runtime_of
from tests.support.wire import now_ms

# The stamps of /proc count from a boot time that is known only to the second.
SLACK = 1100

SCRIPT = """
import json, os, time
time.sleep(1.2)
imported = time.time() * 1000
from cotal_sync._config.card import runtime_of
parent, late = runtime_of("uid"), runtime_of("a later lifecycle")
if os.fork() == 0:
    print(json.dumps([imported, parent, late, runtime_of("uid")]), flush=True)
    os._exit(0)
os.wait()
"""


def test_one_lifecycle_shares_a_random_id_and_another_gets_its_own():
    runtimes = [runtime_of(uid) for uid in ("one", "two", None)]
    assert [runtime_of(uid) for uid in ("one", "two", None)] == runtimes
    assert len({runtime["id"] for runtime in runtimes}) == 3
    for runtime in runtimes:
        assert runtime.keys() == {"id", "startedAt", "source"}
        assert (uuid.UUID(runtime["id"]).version, runtime["source"]) == (4, "endpoint-process")


def test_the_start_is_that_of_the_process_and_never_its_parents():
    launched = now_ms()
    imported, parent, late, child = json.loads(
        subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=60)
    )
    assert type(parent["startedAt"]) is int
    assert launched - SLACK <= parent["startedAt"] <= imported - SLACK
    assert late["startedAt"] == parent["startedAt"] <= child["startedAt"] - SLACK
    assert len({parent["id"], child["id"], runtime_of("uid")["id"]}) == 3
