"""How each kind of sample is run. ``scale`` shrinks the counts, for a quick look."""

import time

from benchmarks.broker import Broker
from benchmarks.processes import ContenderProcess

_BEATS_A_SECOND = 500
_LONG_TTL = 600


def self_timed(contender, scale, job, count, peers=0, **spec):
    """The contender does everything itself, and times itself."""
    ttl = _LONG_TTL if peers else 6
    with Broker(ttl=ttl) as broker:
        broker.fill_roster(peers)
        spec = broker.make_inbox(
            "bench", count=max(8, int(count * scale)), peers=peers, ttl=ttl, **spec
        )
        with ContenderProcess(contender, job, spec) as process:
            return process.read_report()


def backlog(contender, scale, job, count, auth=False):
    """The clock stops when the broker has every ack."""
    with Broker(auth=auth) as broker:
        spec = broker.make_inbox("bench", count=int(count * scale))
        broker.fill_inbox(spec, spec["count"])
        with ContenderProcess(contender, job, spec) as process:
            process.read_report()
            start = time.perf_counter()
            process.resume()
            result = process.read_report()
            broker.wait_until_acknowledged(spec)
            return result | {"rate": spec["count"] / (time.perf_counter() - start)}


def burst(contender, scale, count):
    with Broker() as broker:
        spec = broker.make_inbox("bench", count=int(count * scale))
        posts = b"".join(broker.posts(spec["count"]))
        with ContenderProcess(contender, "listen", spec) as process:
            process.read_report()
            start = time.perf_counter()
            process.resume()
            broker.nats.write(posts)
            process.read_report()
            return {"rate": spec["count"] / (time.perf_counter() - start)}


def round_trip(contender, scale, count):
    """The same contender is at both ends, in two processes."""
    with Broker() as broker:
        answering = broker.make_inbox("answerer", count=int(count * scale))
        asking = broker.make_inbox("asker", count=answering["count"], to=answering["id"])
        with ContenderProcess(contender, "answer", answering) as answerer:
            answerer.read_report()
            answerer.resume()
            with ContenderProcess(contender, "ask", asking) as asker:
                return asker.read_report()


def heartbeats(contender, scale, peers, ttl=6, seconds=3):
    """Peers beat in turn, evenly and at one total rate whatever their number."""
    with Broker(ttl=ttl) as broker:
        broker.fill_roster(peers)
        with ContenderProcess(
            contender, "follow", broker.make_inbox("bench", peers=peers, ttl=ttl)
        ) as process:
            process.read_report()
            broker.fill_roster(peers)
            time.sleep(0.5)
            process.resume()
            start = time.perf_counter()
            for beat in range(int(seconds * scale * _BEATS_A_SECOND)):
                time.sleep(max(0, start + beat / _BEATS_A_SECOND - time.perf_counter()))
                if peers:
                    broker.nats.store_all([broker.heartbeat(beat % peers)])
            process.read_report()
            process.resume()
            result = process.read_report()
            return result | {"per_beat": result["cpu"] / 100 / _BEATS_A_SECOND * 1e6}


def flood(contender, scale, count):
    """Nine in ten messages are posts and the rest DMs, all to handlers that never return."""
    with Broker() as broker:
        spec = broker.make_inbox("bench")
        with ContenderProcess(contender, "grow_stuck", spec) as process:
            process.read_report()
            process.resume()
            for total in (int(count * scale) // 10, int(count * scale) * 9 // 10):
                # In parts, because the broker cuts off a subscriber that is 64 MB behind.
                for _ in range(max(1, total // 10_000)):
                    broker.nats.store_all(broker.posts(9000))
                    broker.fill_inbox(spec, 1000)
                process.read_report()
                process.resume()
                time.sleep(0.5)
            return process.read_report()


def beat_delay(contender, scale, beats):
    """How late the worst heartbeat reaches the broker, measured from the most punctual one."""
    with Broker() as broker:
        spec, listener = broker.make_inbox("bench"), broker.connect()
        with ContenderProcess(contender, "beat_beside_busy_thread", spec) as process:
            process.read_report()
            listener.subscribe(f"$KV.cotal_presence_main.{spec['id']}")
            offsets = []
            for beat in range(max(2, int(beats * scale))):
                listener.read()
                offsets.append(time.perf_counter() - 2 * beat)
            return {"delay": (max(offsets) - min(offsets)) * 1e3}
