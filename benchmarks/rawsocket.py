"""The least that speaks NATS over a blocking socket. It is the floor, and the runner's client."""

import base64
import json
import os
import socket
from pathlib import Path

import nkeys


def frame(subject, body, reply="", message_id=None):
    if message_id is None:
        return f"PUB {subject} {reply} {len(body)}\r\n".encode() + body + b"\r\n"
    headers = f"NATS/1.0\r\nNats-Msg-Id: {message_id}\r\n\r\n"
    line = f"HPUB {subject} {reply} {len(headers)} {len(headers) + len(body)}\r\n{headers}"
    return line.encode() + body + b"\r\n"


class RawSocket:
    def __init__(self, spec):
        self._socket = socket.create_connection(("127.0.0.1", spec["port"]), timeout=120)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb", 65536)
        self.write = self._socket.sendall
        info = json.loads(self._reader.readline()[5:])
        options = {"verbose": False, "headers": True, "no_responders": True}
        if spec.get("creds"):
            lines = Path(spec["creds"]).read_text().split("\n")
            signature = nkeys.from_seed(bytearray(lines[5].encode())).sign(info["nonce"].encode())
            options |= {"jwt": lines[1], "sig": base64.b64encode(signature).decode()}
        self.inbox = f"{spec.get('inbox', '_INBOX')}.{os.urandom(8).hex()}"
        self.write(f"CONNECT {json.dumps(options)}\r\n".encode())
        self.subscribe(self.inbox)

    def subscribe(self, subject):
        self.write(f"SUB {subject} {subject}\r\n".encode())
        self.flush()

    def flush(self):
        self.write(b"PING\r\n")
        while not self._reader.readline().startswith(b"PONG"):
            pass

    def read(self):
        """The next message's subject, reply subject and body."""
        while True:
            words = self._reader.readline().decode().split()
            if words[0] == "PING":
                self.write(b"PONG\r\n")
            elif words[0] == "-ERR":
                raise ConnectionError(" ".join(words))
            elif words[0] in ("MSG", "HMSG"):
                skip = int(words[-2]) if words[0] == "HMSG" else 0
                body = self._reader.read(int(words[-1]) + 2)[skip:-2]
                return words[1], words[3], body

    def read_ack(self):
        answer = json.loads(self.read()[2])
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer

    def request(self, subject, body=b""):
        self.write(frame(subject, body, self.inbox))
        return self.read_ack()

    def store_all(self, frames, window=2000):
        """Write frames that reply to ``inbox``, with at most two windows unacknowledged."""
        batch, unacknowledged = [], 0
        for one in frames:
            batch.append(one)
            if len(batch) == window:
                self.write(b"".join(batch))
                for _ in range(unacknowledged):
                    self.read_ack()
                batch, unacknowledged = [], window
        self.write(b"".join(batch))
        for _ in range(unacknowledged + len(batch)):
            self.read_ack()

    def close(self):
        self._reader.close()
        self._socket.close()
