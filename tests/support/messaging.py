"""Set-ups that the messaging tests share."""

import threading

from tests.support import MAX_WAIT, Seen


def lasting(mesh, role=None):
    """Options for an identity whose inbox outlives its endpoint, and which several can share."""
    if mesh.auth:
        return {"creds": mesh.mint(role=role, read=[">"], post=[">"])}
    return {"actor": "lasting", "lifecycle_uid": "a" * 26, "role": role}


def send_all(sender, to, texts):
    futures = [sender.futures.unicast(to, text, timeout=MAX_WAIT) for text in texts]
    return [future.result() for future in futures]


def pulls(proxy, stream):
    return proxy.published(f"$JS.API.CONSUMER.MSG.NEXT.{stream}_main.")


def is_pulling(proxy):
    """Whether the client still listens for any pull's messages.

    The broker's ``num_waiting`` can be zero for a moment after it has read a pull.
    """
    sent = list(proxy.sent)
    ended = {frame.line.split()[1] for frame in sent if frame.op == "UNSUB"}
    subscribed = [frame.line.split() for frame in sent if frame.op == "SUB"]
    listening = {words[1] for words in subscribed if words[-1] not in ended}
    replies = {frame.line.split()[2] for frame in sent if ".MSG.NEXT." in frame.subject}
    return bool(replies & listening)


def verdicts(proxy, stream="DM"):
    """The acks, naks and terms that went through the proxy, without the renewals."""
    bodies = [frame.body for frame in proxy.published(f"$JS.ACK.{stream}_main.")]
    return [body for body in bodies if body != b"+WPI"]


class Gate(Seen):
    """A handler that records what it is given, and then waits to be let go."""

    def __init__(self):
        super().__init__()
        self._open = threading.Event()
        self.open = self._open.set

    def __call__(self, value):
        self.append(value)
        self._open.wait(MAX_WAIT * 2)
