"""The floor: one blocking socket, with no threads, deadlines or recovery."""

import json
import uuid

from benchmarks import job
from benchmarks.rawsocket import RawSocket, frame


def _dm_frame(nats, message):
    subject, message_id, body = message
    return frame(subject, body, nats.inbox, message_id)


def _pull_frame(nats, spec, batch):
    subject = f"$JS.API.CONSUMER.MSG.NEXT.{spec['stream']}.{spec['durable']}"
    return frame(subject, str(batch).encode(), nats.inbox)


def _sender(spec):
    nats = RawSocket(spec)

    def send():
        nats.write(_dm_frame(nats, job.write_dm(spec, spec["to"])))
        nats.read_ack()

    return send


def send(spec):
    return job.rate_on_threads(spec, _sender(spec))


def send_beside_busy_thread(spec):
    return job.latencies_beside_busy_thread(spec, _sender(spec))


def pipeline(spec):
    nats = RawSocket(spec)
    frames = (_dm_frame(nats, job.write_dm(spec, spec["to"])) for _ in range(spec["count"]))
    return job.rate(spec["count"], lambda: nats.store_all(frames, job.WINDOW // 2))


def drain(spec, batch=job.PULL_BATCH):
    nats, acks = RawSocket(spec), []
    job.ready()
    for start in range(0, spec["count"], batch):
        size = min(batch, spec["count"] - start)
        nats.write(b"".join([*acks, _pull_frame(nats, spec, size)]))
        acks = []
        for _ in range(size):
            subject, reply, body = nats.read()
            job.read(subject, body)
            acks.append(frame(reply, b"+ACK"))
    nats.write(b"".join(acks))
    nats.flush()


def read_singly(spec):
    return drain(spec, batch=1)


def listen(spec):
    nats = RawSocket(spec)
    nats.subscribe(f"cotal.{spec['space']}.chat.*.*.general")
    job.ready()
    for _ in range(spec["count"]):
        subject, _, body = nats.read()
        job.read(subject, body)


def _next_dm(nats):
    """Pass over the acks of our own publishes, which share the inbox."""
    while True:
        subject, reply, body = nats.read()
        if subject != nats.inbox:
            return job.read(subject, body), frame(reply, b"+ACK")


def answer(spec):
    nats = RawSocket(spec)
    nats.write(_pull_frame(nats, spec, 1_000_000))
    job.ready()
    for _ in range(job.WARM_UP + spec["count"]):
        question, ack = _next_dm(nats)
        nats.write(_dm_frame(nats, job.write_answer(spec, question)) + ack)
    job.ready()


def ask(spec):
    nats = RawSocket(spec)
    nats.write(_pull_frame(nats, spec, 1_000_000))

    def round_trip():
        context = uuid.uuid4().hex
        nats.write(_dm_frame(nats, job.write_dm(spec, spec["to"], contextId=context)))
        reply, ack = _next_dm(nats)
        nats.write(ack)
        assert reply["contextId"] == context

    return job.latencies(spec["count"], round_trip)


def read_roster(spec):
    """One Direct Get, with the rival watch's json and cattrs and no checks at all."""
    from benchmarks.contenders.rows import to_presence

    nats, bucket = RawSocket(spec), f"cotal_presence_{spec['space']}"
    request = json.dumps({"seq": 1, "batch": spec["peers"], "next_by_subj": f"$KV.{bucket}.>"})

    def read():
        nats.write(frame(f"$JS.API.DIRECT.GET.KV_{bucket}", request.encode(), nats.inbox))
        rows = [to_presence(json.loads(body)) for body in iter(lambda: nats.read()[2], b"")]
        assert len(rows) == spec["peers"]

    return job.latencies(spec["count"], read, warm_up=1)
