"""The usual wrapper: nats-py on a thread, behind ``run_coroutine_threadsafe(...).result()``."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks import job
from benchmarks.contenders.aio import Client


class Wrapper:
    def __init__(self, spec):
        self._spec, self._loop = spec, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.client = self.call(Client.connect(spec))

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, coroutine):
        return self.submit(coroutine).result()

    def send_later(self):
        return self.submit(self.client.publish(job.write_dm(self._spec, self._spec["to"])))

    def send(self):
        return self.send_later().result()


def send(spec):
    return job.rate_on_threads(spec, Wrapper(spec).send)


def send_beside_busy_thread(spec):
    return job.latencies_beside_busy_thread(spec, Wrapper(spec).send)


def pipeline(spec):
    return job.rate_in_flight(spec, Wrapper(spec).send_later)


def drain(spec, batch=job.PULL_BATCH):
    nats = Wrapper(spec)
    inbox, left = nats.call(nats.client.inbox()), spec["count"]
    job.ready()
    while left:
        for message in nats.call(inbox.fetch(min(batch, left))):
            job.read(message.subject, message.data)
            nats.call(message.ack())
            left -= 1


def read_singly(spec):
    drain(spec, batch=1)


def listen(spec):
    nats, handlers, tally = Wrapper(spec), ThreadPoolExecutor(1), job.Tally(spec["count"])

    def handle(message):
        job.read(message.subject, message.data)
        tally.add()

    async def on_post(message):
        handlers.submit(handle, message)

    nats.call(nats.client.subscribe(on_post))
    job.ready()
    tally.wait()


def answer(spec):
    nats = Wrapper(spec)
    inbox = nats.call(nats.client.inbox())
    job.ready()
    for _ in range(job.WARM_UP + spec["count"]):
        [message] = nats.call(inbox.fetch(1, timeout=60))
        reply = job.write_answer(spec, job.read(message.subject, message.data))
        nats.call(nats.client.publish(reply))
        nats.call(message.ack())


def ask(spec):
    nats = Wrapper(spec)
    nats.call(nats.client.collect_answers())
    return job.latencies(spec["count"], lambda: nats.call(nats.client.ask()))
