"""Plain asyncio nats-py."""

import asyncio
import json
import time
import uuid

import nats

from benchmarks import job


class Client:
    """What an asyncio program would write. The usual wrapper runs the same on a thread."""

    @classmethod
    async def connect(cls, spec):
        self = cls()
        self.spec, self._asks = spec, {}
        login = (
            {"user_credentials": spec["creds"], "inbox_prefix": spec["inbox"]}
            if spec.get("creds")
            else {}
        )
        self.nc = await nats.connect(f"nats://127.0.0.1:{spec['port']}", **login)
        if size := spec.get("read_size"):
            self.nc._transport._io_writer.transport.max_size = size
        self.js = self.nc.jetstream()
        return self

    async def publish(self, message):
        subject, message_id, body = message
        return await self.js.publish(subject, body, headers={"Nats-Msg-Id": message_id})

    async def inbox(self):
        return await self.js.pull_subscribe_bind(self.spec["durable"], self.spec["stream"])

    async def subscribe(self, on_post):
        await self.nc.subscribe(f"cotal.{self.spec['space']}.chat.*.*.general", cb=on_post)
        await self.flush()

    async def flush(self):
        await asyncio.sleep(0)
        await self.nc.flush()

    async def collect_answers(self):
        async def collect(inbox):
            while True:
                for message in await inbox.fetch(1, timeout=60):
                    reply = job.read(message.subject, message.data)
                    self._asks.pop(reply["contextId"]).set_result(reply)
                    await message.ack()

        self._collector = asyncio.create_task(collect(await self.inbox()))

    async def ask(self):
        context = uuid.uuid4().hex
        answered = self._asks[context] = asyncio.get_running_loop().create_future()
        await self.publish(job.write_dm(self.spec, self.spec["to"], contextId=context))
        return await asyncio.wait_for(answered, 30)


async def send(spec):
    client = await Client.connect(spec)

    async def send_share(count):
        for _ in range(count):
            await client.publish(job.write_dm(spec, spec["to"]))

    await send_share(job.WARM_UP)
    tasks, start = spec["threads"], time.perf_counter()
    await asyncio.gather(*(send_share(spec["count"] // tasks) for _ in range(tasks)))
    return {"rate": spec["count"] // tasks * tasks / (time.perf_counter() - start)}


async def pipeline(spec):
    client = await Client.connect(spec)

    async def keep_in_flight(count):
        window = [None] * job.WINDOW
        for n in range(count):
            if oldest := window[n % job.WINDOW]:
                await oldest
            subject, message_id, body = job.write_dm(spec, spec["to"])
            headers = {"Nats-Msg-Id": message_id}
            window[n % job.WINDOW] = await client.js.publish_async(subject, body, headers=headers)
        await asyncio.gather(*filter(None, window))

    await keep_in_flight(job.WARM_UP)
    start = time.perf_counter()
    await keep_in_flight(spec["count"])
    return {"rate": spec["count"] / (time.perf_counter() - start)}


async def drain(spec, batch=job.PULL_BATCH):
    client = await Client.connect(spec)
    inbox, left = await client.inbox(), spec["count"]
    job.ready()
    while left:
        for message in await inbox.fetch(min(batch, left)):
            job.read(message.subject, message.data)
            await message.ack()
            left -= 1
    await client.flush()


async def read_singly(spec):
    await drain(spec, batch=1)


async def listen(spec):
    client, done, left = await Client.connect(spec), asyncio.Event(), spec["count"]

    async def on_post(message):
        nonlocal left
        job.read(message.subject, message.data)
        left -= 1
        if not left:
            done.set()

    await client.subscribe(on_post)
    job.ready()
    await asyncio.wait_for(done.wait(), 120)


async def answer(spec):
    client = await Client.connect(spec)
    inbox = await client.inbox()
    job.ready()
    for _ in range(job.WARM_UP + spec["count"]):
        [message] = await inbox.fetch(1, timeout=60)
        await client.publish(job.write_answer(spec, job.read(message.subject, message.data)))
        await message.ack()


async def ask(spec):
    client, seconds = await Client.connect(spec), []
    await client.collect_answers()
    for _ in range(job.WARM_UP + spec["count"]):
        start = time.perf_counter()
        await client.ask()
        seconds.append(time.perf_counter() - start)
    return job.percentiles(seconds[job.WARM_UP :])


async def _snapshot(client, roster):
    """Count the rows, since the watch's own end-of-snapshot marker can come too early."""
    from benchmarks.contenders.rows import to_presence

    bucket = await client.js.key_value(f"cotal_presence_{client.spec['space']}")
    watcher = await bucket.watchall()

    async def take(until):
        async for entry in watcher:
            if entry:
                roster[entry.key] = to_presence(json.loads(entry.value))
                if len(roster) == until:
                    return

    await take(client.spec["peers"])
    return watcher, take


async def read_roster(spec):
    client, seconds = await Client.connect(spec), []
    for _ in range(1 + spec["count"]):
        start = time.perf_counter()
        watcher, _ = await _snapshot(client, {})
        seconds.append(time.perf_counter() - start)
        await watcher.stop()
    return job.percentiles(seconds[1:])


async def follow(spec):
    _, take = await _snapshot(await Client.connect(spec), {})
    following = asyncio.create_task(take(until=None))
    try:
        return await asyncio.to_thread(job.cpu_share)
    finally:
        following.cancel()
