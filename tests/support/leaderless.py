"""Stand-ins for a cluster's replicas that are silent, behind, or without a leader."""

import itertools
import json
import math

from tests.support import Seen


def as_cluster_node(frame):
    """A proxy's ``to_client``, which has the broker greet as a node of a cluster."""
    if frame.op != "INFO":
        return True
    return b"INFO %s\r\n" % json.dumps(json.loads(frame.line[5:]) | {"cluster": "test"}).encode()


def with_body(frame, value):
    body = json.dumps(value).encode()
    return b" ".join([*frame.line.split()[:-1], b"%d\r\n" % len(body)]) + body + b"\r\n"


class LeaderlessReplica:
    """A proxy's ``to_client``, which has the next descriptions of a stream show it as empty."""

    def __init__(self, stream, answers=math.inf):
        self._stream = stream
        self._answers = answers
        self.described = Seen()

    def __call__(self, frame):
        if b"stream_info_response" not in frame.body or len(self.described) >= self._answers:
            return as_cluster_node(frame)
        info = json.loads(frame.body)
        if info.get("config", {}).get("name") != self._stream:
            return True
        self.described(frame)
        info["cluster"] = {"name": "test"}
        info["state"] |= {"messages": 0, "first_seq": 0, "last_seq": 0}
        return with_body(frame, info)


class Replicas:
    """A proxy's ``to_client``, which presents a bucket as one with three replicas.

    Each of ``answers`` is what one Direct Get receives: the real answer for True, silence for
    False, or ``EMPTY``. Later ones receive ``then``.
    """

    EMPTY = b"NATS/1.0 404 Message Not Found\r\n\r\n"

    def __init__(self, *answers, then=True, **cluster):
        self._answers = itertools.chain(answers, itertools.repeat(then))
        self._by_inbox = {}
        self.cluster = {"leader": "a", "replicas": [{"current": False}]} | cluster

    def __call__(self, frame):
        if b"stream_info_response" in frame.body and "config" in (info := json.loads(frame.body)):
            info["config"]["num_replicas"] = 3
            return with_body(frame, info | {"cluster": self.cluster})
        if frame.op != "HMSG" or not (b"Nats-Sequence" in frame.body or b"204 EOB" in frame.body):
            return as_cluster_node(frame)
        if frame.subject in self._by_inbox:
            return self._by_inbox[frame.subject] is True
        answer = self._by_inbox[frame.subject] = next(self._answers)
        if answer is not self.EMPTY:
            return answer
        sizes = b"%d %d\r\n" % (len(answer), len(answer))
        return b" ".join([*frame.line.split()[:3], sizes]) + answer + b"\r\n"
