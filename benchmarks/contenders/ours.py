"""cotal_sync, through its public API. Only the identity is set, so that the runner knows it."""

import itertools
import logging
import threading
from functools import partial

import psutil

import cotal_sync
from benchmarks import batches, job


def _endpoint(spec, **options):
    link = f"cotal://127.0.0.1:{spec['port']}/{spec['space']}"
    who = {"actor": spec["id"].partition(".")[2], "lifecycle_uid": spec["uid"]}
    return cotal_sync.CotalEndpoint(link, name="bench", **who, **options)


def _peer(spec):
    """Where the runner keeps a large roster alive with a longer TTL, ours has to match it."""
    return _endpoint(spec, presence_ttl=spec.get("ttl")).start()


def _check(delivery):
    if delivery.text != job.TEXT:
        raise ValueError("a bad message")


def _counting(spec):
    tally = job.Tally(spec["count"])

    def handle(delivery):
        _check(delivery)
        tally.add()

    return handle, tally


def send(spec):
    mesh = _peer(spec)
    return job.rate_on_threads(spec, lambda: mesh.unicast(spec["to"], job.TEXT))


def send_beside_busy_thread(spec):
    mesh = _peer(spec)
    return job.latencies_beside_busy_thread(spec, lambda: mesh.unicast(spec["to"], job.TEXT))


def pipeline(spec):
    mesh = _peer(spec)
    return job.rate_in_flight(spec, lambda: mesh.futures.unicast(spec["to"], job.TEXT))


def drain(spec):
    mesh, (handle, tally) = _peer(spec), _counting(spec)
    job.ready()
    mesh.on_dm(handle)
    tally.wait()


def read_singly(spec):
    handle, tally = _counting(spec)

    def handle_and_ack(delivery):
        handle(delivery)
        delivery.ack()

    reader = _endpoint(spec, creds=spec["creds"], dm_only=cotal_sync.DmOnly(handle_and_ack))
    job.ready()
    reader.start()
    tally.wait()


def listen(spec):
    mesh, (handle, tally) = _peer(spec), _counting(spec)
    mesh.on_channel("general", handle)
    job.ready()
    tally.wait()


def answer(spec):
    def reply(question):
        _check(question)
        question.reply(job.TEXT)

    _peer(spec).on_dm(reply)
    job.ready()


def ask(spec):
    mesh = _peer(spec)
    return job.latencies(spec["count"], lambda: _check(mesh.ask(spec["to"], job.TEXT)))


def work(spec):
    worker = _endpoint(spec, role="doubler", store=spec["store"])
    if "shape" in spec:
        worker.on_frame(batches.score)
    elif spec.get("plain"):
        worker.on_task(lambda task: task.reply(data=2 * task.data))
    else:
        worker.on_item(partial(batches.double, sleep=spec.get("sleep", 0)))
    worker.start()
    job.ready()


def map_items(spec):
    mesh = _endpoint(spec, store=spec["store"]).start()
    numbers = itertools.count()

    def run(items):
        name = f"run {next(numbers)}" if spec.get("stored") else None
        batch = mesh.batch("doubler", items, id=name, progress=False)
        if "shape" in spec:
            return batch.to_frame()["answer"]
        return [answer.data for answer in batch.results()]

    return batches.timed(spec, run)


def read_roster(spec):
    mesh = _endpoint(spec, presence_ttl=spec["ttl"], watch_presence=False)

    def read():
        if len(mesh.read_presence()) != spec["peers"]:
            raise ValueError("a wrong roster")

    return job.latencies(spec["count"], read, warm_up=1)


def follow(spec):
    mesh = _peer(spec)
    mesh.roster()
    share = job.cpu_share()
    if sum(peer.status != "offline" for peer in mesh.roster()) != spec["peers"] + 1:
        raise ValueError("a wrong roster")
    return share


def beat_beside_busy_thread(spec):
    _peer(spec)
    waiting = threading.Thread(target=job.ready)
    waiting.start()
    while waiting.is_alive():
        sum(range(1000))


def _megabytes():
    return psutil.Process().memory_info().rss / 1e6


def grow_sending(spec):
    mesh, sizes = _peer(spec), []
    for count in (spec["count"] // 10, spec["count"] - spec["count"] // 10):
        job.keep_in_flight(count, lambda: mesh.futures.unicast(spec["to"], job.TEXT))
        sizes.append(_megabytes())
    return {"growth": sizes[1] - sizes[0]}


def grow_receiving(spec):
    mesh, (handle, tally) = _peer(spec), _counting(spec)
    early = job.Tally(spec["count"] // 10)
    job.ready()
    mesh.on_dm(lambda delivery: (handle(delivery), early.add()))
    early.wait()
    before = _megabytes()
    tally.wait()
    return {"growth": _megabytes() - before}


def grow_stuck(spec):
    logging.getLogger("cotal_sync").setLevel(logging.ERROR)  # It rightly warns of the overflow.
    mesh, never = _peer(spec), threading.Event()
    mesh.on_channel("general", lambda _: never.wait())
    mesh.on_dm(lambda _: never.wait())
    sizes = []
    job.ready()
    for _ in range(2):
        job.ready()
        mesh.unicast(spec["to"], "This is answered only after the flood so far has been read.")
        sizes.append(_megabytes())
    return {"growth": sizes[1] - sizes[0]}
