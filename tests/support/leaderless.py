"""A stand-in for a replica that describes its stream while the stream has no leader."""

import json
import math

from tests.support import Seen


class LeaderlessReplica:
    """A proxy's ``to_client``, which has the next descriptions of a stream show it as empty."""

    def __init__(self, stream, answers=math.inf):
        self._stream = stream
        self._answers = answers
        self.described = Seen()

    def __call__(self, frame):
        if frame.op == "INFO":
            greeting = json.loads(frame.line[5:]) | {"cluster": "test"}
            return b"INFO %s\r\n" % json.dumps(greeting).encode()
        if b"stream_info_response" not in frame.body or len(self.described) >= self._answers:
            return True
        info = json.loads(frame.body)
        if info.get("config", {}).get("name") != self._stream:
            return True
        self.described(frame)
        info["cluster"] = {"name": "test"}
        info["state"] |= {"messages": 0, "first_seq": 0, "last_seq": 0}
        body = json.dumps(info).encode()
        return b" ".join([*frame.line.split()[:-1], b"%d\r\n" % len(body)]) + body + b"\r\n"
