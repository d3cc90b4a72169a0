"""How each kind of sample is run. ``scale`` shrinks the counts, for a quick look."""

import subprocess
import sys
import time

from benchmarks.players import OURS, Player
from benchmarks.stage import Stage

_BEATS_A_SECOND = 500
_LONG_TTL = 600


def solo(contender, scale, job, count, peers=0, **spec):
    """The contender does everything itself, and times itself."""
    ttl = _LONG_TTL if peers else 6
    with Stage(ttl=ttl) as stage:
        stage.fill_roster(peers)
        spec = stage.cast("bench", count=max(8, int(count * scale)), peers=peers, ttl=ttl, **spec)
        with Player(contender, job, spec) as player:
            return player.hear()


def backlog(contender, scale, job, count, auth=False):
    """The clock stops when the broker has every ack."""
    with Stage(auth=auth) as stage:
        spec = stage.cast("bench", count=int(count * scale))
        stage.fill_inbox(spec, spec["count"])
        with Player(contender, job, spec) as player:
            player.hear()
            start = time.perf_counter()
            player.go()
            result = player.hear()
            stage.wait_until_acknowledged(spec)
            return result | {"rate": spec["count"] / (time.perf_counter() - start)}


def burst(contender, scale, count):
    with Stage() as stage:
        spec = stage.cast("bench", count=int(count * scale))
        posts = b"".join(stage.posts(spec["count"]))
        with Player(contender, "listen", spec) as player:
            player.hear()
            start = time.perf_counter()
            player.go()
            stage.nats.write(posts)
            player.hear()
            return {"rate": spec["count"] / (time.perf_counter() - start)}


def conversation(contender, scale, count):
    """The same contender is at both ends, in two processes."""
    with Stage() as stage:
        answering = stage.cast("answerer", count=int(count * scale))
        asking = stage.cast("asker", count=answering["count"], to=answering["id"])
        with Player(contender, "answer", answering) as answerer:
            answerer.hear()
            answerer.go()
            with Player(contender, "ask", asking) as asker:
                return asker.hear()


def heartbeats(contender, scale, peers, ttl=6, seconds=3):
    """Peers beat in turn, evenly and at one total rate whatever their number."""
    with Stage(ttl=ttl) as stage:
        stage.fill_roster(peers)
        with Player(contender, "follow", stage.cast("bench", peers=peers, ttl=ttl)) as player:
            player.hear()
            stage.fill_roster(peers)
            time.sleep(0.5)
            player.go()
            start = time.perf_counter()
            for beat in range(int(seconds * scale * _BEATS_A_SECOND)):
                time.sleep(max(0, start + beat / _BEATS_A_SECOND - time.perf_counter()))
                if peers:
                    stage.nats.store_all([stage.heartbeat(beat % peers)])
            player.hear()
            player.go()
            result = player.hear()
            return result | {"per_beat": result["cpu"] / 100 / _BEATS_A_SECOND * 1e6}


def flood(contender, scale, count):
    """Nine in ten messages are posts and the rest DMs, all to handlers that never return."""
    with Stage() as stage:
        spec = stage.cast("bench")
        with Player(contender, "grow_stuck", spec) as player:
            player.hear()
            player.go()
            for total in (int(count * scale) // 10, int(count * scale) * 9 // 10):
                # In parts, because the broker cuts off a subscriber that is 64 MB behind.
                for _ in range(max(1, total // 10_000)):
                    stage.nats.store_all(stage.posts(9000))
                    stage.fill_inbox(spec, 1000)
                player.hear()
                player.go()
                time.sleep(0.5)
            return player.hear()


def beat_delay(contender, scale, beats):
    """How late the worst heartbeat reaches the broker, measured from the most punctual one."""
    with Stage() as stage:
        spec, listener = stage.cast("bench"), stage.connect()
        with Player(contender, "beat_beside_busy_thread", spec) as player:
            player.hear()
            listener.subscribe(f"$KV.cotal_presence_main.{spec['id']}")
            offsets = []
            for beat in range(max(2, int(beats * scale))):
                listener.read()
                offsets.append(time.perf_counter() - 2 * beat)
            return {"delay": (max(offsets) - min(offsets)) * 1e3}


def importing(contender, scale):
    statement = "from cotal_sync import connect" if contender is OURS else "import nats"
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return {"time": float(subprocess.check_output([sys.executable, "-c", code])) * 1e3}
