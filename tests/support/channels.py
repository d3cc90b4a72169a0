"""Posting in bulk, proving that nothing more is on its way, and calling the delivery daemon."""

import json
import uuid

from tests.support import MAX_WAIT, eventually
from tests.support.wire import envelope


def flood(wire, channel, texts, sender="local.raw"):
    """Post without waiting for each post to be stored."""
    subject = f"cotal.main.chat.{sender}.{channel}"
    post = envelope("", sender, channel=channel)
    batch = uuid.uuid4().hex

    async def publish():
        for n, text in enumerate(texts):
            body = post | {"id": f"{batch}-{n}", "parts": [{"kind": "text", "text": text}]}
            if n % 500 == 499 or n == len(texts) - 1:
                await wire.nc.request(subject, json.dumps(body).encode(), MAX_WAIT)
            else:
                await wire.nc.publish(subject, json.dumps(body).encode())

    wire.run(publish())


def settled(seen, wire, channel):
    """The texts that a handler has had, up to a post made now."""
    last = f"last-{uuid.uuid4()}"
    wire.post(channel, last)
    eventually(lambda: seen and last in seen.texts)
    return [text for text in seen.texts if not text.startswith("last-")]


def receive_until(endpoint, last):
    """Acknowledge and return what ``receive`` gives before the message whose text is ``last``."""
    received = []
    while True:
        with endpoint.receive(MAX_WAIT) as delivery:
            if delivery.text == last:
                return received
            received.append(delivery)


def wait_for_copies(wire, count):
    """Wait until the daemon has written this many durable copies, for all members together."""
    eventually(lambda: wire.state("DLV")["last_seq"] >= count)


def disconnect(endpoint, proxy):
    """Cut the link, and keep it cut until ``proxy.resume()``."""
    proxy.cut(refuse=True)
    eventually(lambda: endpoint.health()["state"] == "reconnecting")


def ask_daemon(wire, subject, body):
    """A request whose reply comes beneath its own subject, as the daemon demands."""
    reply = f"{subject}.reply.{uuid.uuid4()}"
    answers = wire.subscribe(reply)
    wire.publish(subject, body, reply=reply)
    return json.loads(answers.wait()[0].data)


def control(wire, caller, op, **args):
    request = {"op": op, "args": args, "from": {"id": caller, "name": "raw"}}
    return ask_daemon(wire, f"cotal.main.ctl.delivery.{caller}", request)


def memberships(wire, creds):
    reply = control(wire, creds.id, "listMemberships", lifecycleUid=creds.lifecycle_uid)
    return sorted(row["channel"] for row in reply["data"]["memberships"])


def bodies(messages):
    return [json.loads(message.data) for message in messages]
