"""A blocking view of a broker through plain nats-py, sharing no code with the product."""

import asyncio
import base64
import json
import tempfile
import threading
import time
import uuid
from pathlib import Path

import jsonschema
import nats

from tests.support import MAX_WAIT, Seen

_SCHEMA = json.loads((Path(__file__).parents[1] / "data" / "cotal.schema.json").read_text())


def validate(value, definition="CotalMessage"):
    jsonschema.Draft7Validator(_SCHEMA | {"$ref": f"#/definitions/{definition}"}).validate(value)


def now_ms():
    return int(time.time() * 1000)


def envelope(text="hi", sender="local.raw", **members):
    return {
        "id": str(uuid.uuid4()),
        "ts": now_ms(),
        "space": "main",
        "from": {"id": sender, "name": sender.partition(".")[2]},
        "parts": [{"kind": "text", "text": text}],
    } | members


def presence_row(key="local.raw", name=None, **members):
    card = {"id": key, "name": name or key.partition(".")[2], "kind": "agent"}
    return {"card": card, "status": "idle", "ts": now_ms()} | members


def _encode(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class Wire:
    """A client that may do anything in the space ``main``, and reconnects after a restart."""

    def __init__(self, mesh, **options):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._folder = tempfile.TemporaryDirectory()
        if mesh.auth:
            # The oldest nats-py that is supported takes credentials only from a file.
            creds = Path(self._folder.name, "admin.creds")
            creds.write_text(mesh.admin_creds)
            options.setdefault("user_credentials", str(creds))

        async def ignore(_):
            pass

        self.nc = self.run(
            nats.connect(
                mesh.url,
                reconnect_time_wait=0.05,
                max_reconnect_attempts=-1,
                error_cb=ignore,
                **options,
            )
        )

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(MAX_WAIT * 2)

    def close(self):
        async def close():
            await asyncio.wait([asyncio.create_task(self.nc.close())], timeout=2)
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.run(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._folder.cleanup()

    def flush(self):
        # nats-py's PING can overtake queued commands, so one flush proves nothing.
        self.run(self.nc.flush(MAX_WAIT))
        self.run(self.nc.flush(MAX_WAIT))

    def publish(self, subject, body=b"", **options):
        self.run(self.nc.publish(subject, _encode(body), **options))
        self.flush()

    def request(self, subject, body=b"", headers=None):
        reply = self.run(self.nc.request(subject, _encode(body), MAX_WAIT, headers=headers))
        return json.loads(reply.data)

    def store(self, subject, body, headers=None):
        """Publish through JetStream, and return the sequence."""
        return self.request(subject, body, headers)["seq"]

    def store_many(self, messages):
        """Store (subject, body) pairs quickly and in order."""

        async def store():
            for start in range(0, len(messages), 500):
                batch = messages[start : start + 500]
                await asyncio.gather(*(self.nc.request(s, _encode(b), MAX_WAIT) for s, b in batch))

        self.run(store())

    def api(self, operation, body=b""):
        return self.request(f"$JS.API.{operation}", body)

    def limit_inboxes(self, count):
        """Make the DM stream anew, with room for so many consumers."""
        config = self.api("STREAM.INFO.DM_main")["config"]
        self.api("STREAM.DELETE.DM_main")
        assert "error" not in self.api("STREAM.CREATE.DM_main", config | {"max_consumers": count})

    def subscribe(self, subject, answer=None, **options):
        """Record nats-py messages. ``answer`` maps one to the body of its reply, or to None."""
        seen = Seen()

        async def on_message(message):
            seen(message)
            if answer and (body := answer(message)) is not None:
                await self.nc.publish(message.reply, _encode(body))

        self.run(self.nc.subscribe(subject, cb=on_message, **options))
        self.flush()
        return seen

    def dm(self, to, text="hi", sender="local.raw", **members):
        message = envelope(text, sender, to=to, **members)
        self.store(f"cotal.main.inst.{to}.{sender}", message)
        return message

    def post(self, channel, text="hi", sender="local.raw", **members):
        message = envelope(text, sender, channel=channel, **members)
        self.store(f"cotal.main.chat.{sender}.{channel}", message)
        return message

    def put(self, bucket, key, value, headers=None):
        return self.store(f"$KV.cotal_{bucket}_main.{key}", value, headers)

    def get(self, bucket, key):
        query = {"last_by_subj": f"$KV.cotal_{bucket}_main.{key}"}
        found = self.api(f"STREAM.MSG.GET.KV_cotal_{bucket}_main", query).get("message")
        return found and json.loads(base64.b64decode(found.get("data", "bnVsbA==")))

    def state(self, stream):
        return self.api(f"STREAM.INFO.{stream}_main")["state"]

    def stored(self, stream):
        """The (subject, header block, envelope) of each message in a stream such as ``DM``."""
        rows = []
        state = self.state(stream)
        for seq in range(max(1, state["first_seq"]), state["last_seq"] + 1):
            if row := self.api(f"STREAM.MSG.GET.{stream}_main", {"seq": seq}).get("message"):
                headers, body = (base64.b64decode(row.get(key, "")) for key in ("hdrs", "data"))
                rows.append((row["subject"], headers, json.loads(body)))
        return rows

    def consumers(self, stream):
        return self.api(f"CONSUMER.LIST.{stream}_main")["consumers"]

    def inbox(self, endpoint, stream="DM"):
        """The consumer info of an endpoint's DM or DLV durable."""
        prefix = f"{stream.lower()}_{endpoint.id.replace('.', '-')}-"
        return next((c for c in self.consumers(stream) if c["name"].startswith(prefix)), None)

    def is_drained(self, endpoint, stream="DM"):
        info = self.inbox(endpoint, stream)
        return info["num_pending"] == info["num_ack_pending"] == 0
