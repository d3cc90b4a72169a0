"""The work that every Python rival does for each message, and a sample's talk with the runner."""

import json
import statistics
import sys
import threading
import time
import uuid

TEXT = "The quick brown fox jumps over the lazy dog. " * 2
WARM_UP = 300
WINDOW = 256
PULL_BATCH = 256


def write_dm(spec, to, **members):
    """The subject, id and body of a DM of about 300 bytes."""
    message_id = str(uuid.uuid4())
    envelope = {
        "id": message_id,
        "ts": int(time.time() * 1000),
        "space": spec["space"],
        "from": {"id": spec["id"], "name": "bench"},
        "to": to,
        "parts": [{"kind": "text", "text": TEXT}],
        **members,
    }
    subject = f"cotal.{spec['space']}.inst.{to}.{spec['id']}"
    return subject, message_id, json.dumps(envelope).encode()


def write_answer(spec, question):
    return write_dm(
        spec, question["from"]["id"], replyTo=question["id"], contextId=question["contextId"]
    )


def read(subject, body):
    """Parse a message, check its sender against the subject, and look at its text."""
    envelope, tokens = json.loads(body), subject.split(".")
    sender = tokens[3:5] if tokens[2] == "chat" else tokens[5:7]
    if envelope["from"]["id"] != ".".join(sender) or envelope["parts"][0]["text"] != TEXT:
        raise ValueError(f"a bad message on {subject}")
    return envelope


def report(result):
    print(json.dumps(result), flush=True)


def ready():
    """Tell the runner that set-up is over, and wait for its word."""
    report({})
    sys.stdin.readline()


def rate(count, work):
    start = time.perf_counter()
    work()
    return {"rate": count / (time.perf_counter() - start)}


def rate_on_threads(spec, send):
    def send_share():
        for _ in range(spec["count"] // spec["threads"]):
            send()

    def send_all():
        threads = [threading.Thread(target=send_share) for _ in range(spec["threads"])]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    for _ in range(WARM_UP):
        send()
    return rate(spec["count"], send_all)


def keep_in_flight(count, submit):
    """Submit ``count`` futures, waiting for the oldest whenever the window is full."""
    window = [None] * WINDOW
    for n in range(count):
        if oldest := window[n % WINDOW]:
            oldest.result()
        window[n % WINDOW] = submit()
    for future in filter(None, window):
        future.result()


def rate_in_flight(spec, submit):
    keep_in_flight(WARM_UP, submit)
    return rate(spec["count"], lambda: keep_in_flight(spec["count"], submit))


def latencies(count, call, warm_up=WARM_UP, pause=0):
    seconds = []
    for _ in range(warm_up + count):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
        if pause:
            time.sleep(pause)
    return percentiles(seconds[warm_up:])


def percentiles(seconds):
    ordered = sorted(seconds)
    return {
        "median": statistics.median(ordered) * 1e3,
        "p99": ordered[len(ordered) * 99 // 100] * 1e3,
    }


def latencies_beside_busy_thread(spec, send):
    done = threading.Event()

    def spin():
        while not done.is_set():
            sum(range(1000))

    threading.Thread(target=spin).start()
    try:
        # With a pause after each, as in a real program, so that the busy thread has the GIL.
        return latencies(spec["count"], send, warm_up=2, pause=0.01)
    finally:
        done.set()


def cpu_share():
    """The share of one core that this process uses between two words from the runner."""
    ready()
    cpu, wall = time.process_time(), time.perf_counter()
    ready()
    return {"cpu": (time.process_time() - cpu) / (time.perf_counter() - wall) * 100}


class Tally:
    """Counts handled messages, on one thread, for another that waits."""

    def __init__(self, count):
        self._left, self._done = count, threading.Event()

    def add(self):
        self._left -= 1
        if not self._left:
            self._done.set()

    def wait(self):
        if not self._done.wait(300):
            raise TimeoutError(f"{self._left} messages never arrived")
