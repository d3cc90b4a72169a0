"""A stand-in for a replica that describes its stream while the stream has no leader."""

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
