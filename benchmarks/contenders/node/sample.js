// The same jobs on the client that upstream is built on: node sample.js JOB SPEC
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { jetstream } from "@nats-io/jetstream";
import { connect, credsAuthenticator } from "@nats-io/transport-node";

const TEXT = "The quick brown fox jumps over the lazy dog. ".repeat(2);
// V8 needs a longer warm-up than CPython before its compiler has done its work.
const WARM_UP = 3000;
const WINDOW = 256;
const PULL_BATCH = 256;

const spec = JSON.parse(process.argv[3]);
const words = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const login = spec.creds && {
  authenticator: credsAuthenticator(readFileSync(spec.creds)),
  inboxPrefix: spec.inbox,
};
const nc = await connect({ servers: `127.0.0.1:${spec.port}`, ...login });
const js = jetstream(nc);

async function ready() {
  console.log("{}");
  await words.next();
}

function publish(to, members) {
  const id = randomUUID();
  const from = { id: spec.id, name: "bench" };
  const parts = [{ kind: "text", text: TEXT }];
  const body = JSON.stringify({ id, ts: Date.now(), space: spec.space, from, to, parts, ...members });
  return js.publish(`cotal.${spec.space}.inst.${to}.${spec.id}`, body, { msgID: id });
}

function read(message) {
  const envelope = message.json();
  const tokens = message.subject.split(".");
  const sender = tokens[2] === "chat" ? tokens.slice(3, 5) : tokens.slice(5, 7);
  if (envelope.from.id !== sender.join(".") || envelope.parts[0].text !== TEXT) {
    throw new Error(`a bad message on ${message.subject}`);
  }
  return envelope;
}

async function consume(batch = PULL_BATCH) {
  const consumer = await js.consumers.get(spec.stream, spec.durable);
  return consumer.consume({ max_messages: batch });
}

async function send(lanes = spec.threads) {
  const sendAll = async (count) => {
    const lane = async () => {
      while (count-- > 0) await publish(spec.to);
    };
    await Promise.all(Array.from({ length: lanes }, lane));
  };
  await sendAll(WARM_UP);
  const start = performance.now();
  await sendAll(spec.count);
  return { rate: (spec.count / (performance.now() - start)) * 1000 };
}

async function drain(batch) {
  await ready();
  let left = spec.count;
  for await (const message of await consume(batch)) {
    read(message);
    message.ack();
    if (!--left) break;
  }
}

async function listen() {
  const posts = nc.subscribe(`cotal.${spec.space}.chat.*.*.general`, { max: spec.count });
  await nc.flush();
  await ready();
  for await (const message of posts) read(message);
}

async function answer() {
  const questions = await consume();
  await ready();
  let left = WARM_UP + spec.count;
  for await (const message of questions) {
    const { id, from, contextId } = read(message);
    await publish(from.id, { replyTo: id, contextId });
    message.ack();
    if (!--left) break;
  }
}

async function ask() {
  const answers = (await consume())[Symbol.asyncIterator]();
  const times = [];
  for (let n = 0; n < WARM_UP + spec.count; n++) {
    const start = performance.now();
    const contextId = randomUUID();
    await publish(spec.to, { contextId });
    const { value: message } = await answers.next();
    if (read(message).contextId !== contextId) throw new Error("a wrong answer");
    message.ack();
    times.push(performance.now() - start);
  }
  const sorted = times.slice(WARM_UP).sort((a, b) => a - b);
  return { median: sorted[sorted.length >> 1], p99: sorted[Math.floor(sorted.length * 0.99)] };
}

const jobs = { send, drain, listen, answer, ask, pipeline: () => send(WINDOW), read_singly: () => drain(1) };
console.log(JSON.stringify((await jobs[process.argv[2]]()) ?? {}));
while (!(await words.next()).done);
process.exit(0);
