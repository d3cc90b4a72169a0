"""A real cluster of three nodes, with three replicas of every stream, that is used as a mesh."""

import asyncio
import contextlib
import signal
import time

from msgspec.structs import replace

from cotal_sync._nats import jetstream, subjects
from cotal_sync._wire import streams
from cotal_sync.errors import CotalError
from cotal_sync.testing import LocalMesh
from cotal_sync.testing._broker import HOST, Broker, find_server, free_port

#: An election takes up to ten seconds a try.
ELECTION = 90


class Node(Broker):
    """One nats-server of a cluster. ``start()`` brings it back on the same ports and store."""

    @property
    def name(self):
        return self.config["server_name"]

    @property
    def url(self):
        return f"nats://{HOST}:{self.port}"

    def lame_duck(self):
        """Have it give up what it leads, tell its clients to leave, and exit some seconds later."""
        self.signal(signal.SIGUSR2)

    def restart(self):
        self.kill()
        self.start()

    def __repr__(self):
        return f"<Node {self.name} at {self.url}>"


class _Nodes:
    """All the nodes, in the place of a local mesh's one broker."""

    def __init__(self, nodes, config):
        self.nodes = nodes
        self.config = config

    @property
    def _running(self):
        return next((node for node in self.nodes if node.pid), self.nodes[0])

    @property
    def port(self):
        return self._running.port

    @property
    def pid(self):
        return self._running.pid

    def log(self):
        return "".join(node.log() for node in self.nodes)

    def signal(self, number):
        for node in self.nodes:
            node.signal(number)

    def kill(self):
        for node in self.nodes:
            node.kill()


class Cluster(LocalMesh):
    """A ``LocalMesh`` on three nodes, which takes the same options, ``auth=True`` included.

    ``url``, ``port`` and ``link`` lead to the first node that is running, and an endpoint learns of
    the others from it. ``kill``, ``restart``, ``freeze``, ``thaw`` and ``log`` apply to all three.
    ``node_config`` maps a node's index to settings for it alone. With ``advertise=False`` the
    nodes tell their clients nothing of each other.
    """

    def __init__(self, *args, node_config=lambda index: {}, advertise=True, **options):
        self._advertise = advertise
        self.nodes = []
        #: For plain nats-py clients, which can fail or spin if the nodes end one after another.
        self.before_stop = contextlib.ExitStack()
        self._node_config = node_config
        self._program = options.get("server") or find_server()
        super().__init__(*args, **options)

    @property
    def urls(self):
        return [node.url for node in self.nodes]

    def stop(self):
        self.before_stop.close()
        super().stop()

    def node_of(self, endpoint):
        """The node that an endpoint is connected to, or None."""
        port = (endpoint.health()["server"] or ":0").rpartition(":")[2]
        return next((node for node in self.nodes if node.port == int(port)), None)

    def leader(self, stream="DM", consumer=None):
        """The node that leads a stream such as ``DM``, or one of its consumers, once one does."""
        name = self._space.stream(stream)
        subject = subjects.consumer_info(name, consumer) if consumer else subjects.stream_info(name)

        async def find(conn):
            info = await jetstream.api(conn, subject, timeout=1)
            leader = info.get("cluster", {}).get("leader")
            return next((node for node in self.nodes if node.name == leader and node.pid), None)

        return self._until(find)

    def kill_leader(self, stream="DM", consumer=None):
        """End that leader with SIGKILL, and return it."""
        node = self.leader(stream, consumer)
        node.kill()
        return node

    def gather_leaders(self):
        """Have the node that leads the cluster lead every stream too, and return it."""
        elected = "Self is new JetStream cluster metadata leader"

        def last_elected(node):
            lines = [line for line in node.log().splitlines() if elected in line]
            return lines[-1].partition(" ")[2] if lines else ""

        chosen = max(self.nodes, key=last_elected)

        async def has_all(conn):
            for config in self._stream_configs():
                info = await jetstream.api(conn, subjects.stream_info(config["name"]), timeout=1)
                if info["cluster"].get("leader") != chosen.name:
                    subject = f"$JS.API.STREAM.LEADER.STEPDOWN.{config['name']}"
                    await jetstream.api(conn, subject, {"placement": {"preferred": chosen.name}})
                    return False
            return True

        self._until(has_all)
        return chosen

    @contextlib.contextmanager
    def lagging(self, consumer, stream="DM"):
        """Have a consumer led by a node whose copy of the stream gets nothing new, for a block."""
        name = self._space.stream(stream)
        leader = self.gather_leaders()
        node = next(node for node in reversed(self.nodes) if node is not leader)
        info = self._until(lambda conn: jetstream.api(conn, subjects.stream_info(name), timeout=1))
        denied = {"deny": [f"$NRG.*.{info['cluster']['raft_group']}"]}
        node.config["cluster"]["permissions"] = {"import": denied, "export": denied}
        node.restart()

        async def leads(conn):
            info = await jetstream.api(conn, subjects.consumer_info(name, consumer), timeout=1)
            if "cluster" not in info:
                return False  # The restarted node has answered for a consumer that it lacks yet.
            if info["cluster"].get("leader") != node.name:
                subject = f"$JS.API.CONSUMER.LEADER.STEPDOWN.{name}.{consumer}"
                request = {"placement": {"preferred": node.name}}
                await jetstream.api(conn, subject, request, timeout=1)
            return info["cluster"].get("leader") == node.name

        self._until(leads)
        yield
        del node.config["cluster"]["permissions"]
        node.restart()

    def consumer_names(self, stream):
        """A stream's consumers, with those on a node that is down."""
        subject = f"$JS.API.CONSUMER.NAMES.{stream}"
        return self._until(lambda conn: jetstream.api(conn, subject, timeout=1))["consumers"]

    def heal(self):
        """Start the nodes that are down, and wait until every replica has caught up."""
        for node in self.nodes:
            if not node.pid:
                node.restart()

        async def is_whole(conn):
            for config in self._stream_configs():
                info = await jetstream.api(conn, subjects.stream_info(config["name"]), timeout=1)
                followers = info["cluster"].get("replicas", ())
                if sum(follower["current"] for follower in followers) < 2:
                    return False
            return True

        self._until(is_whole)

    def _until(self, check):
        deadline = time.monotonic() + ELECTION
        while True:
            try:
                if found := self._admin().run(check):
                    return found
            except CotalError as error:
                found = error
            assert time.monotonic() < deadline, f"the cluster is not ready: {found!r}"
            time.sleep(0.1)

    def _stream_configs(self):
        ttls = {"presence": self._timings["presence_ttl"], "channels": 0}
        if self.auth:
            ttls |= {"delivery": 30, "acl": 0}
        buckets = [streams.bucket(self._space, kind, ttl) for kind, ttl in ttls.items()]
        configs = buckets + streams.message_streams(self._space)
        return [config | {"num_replicas": 3} for config in configs]

    def _make_nodes(self):
        ports = set()
        while len(ports) < 6:
            ports.add(free_port())
        routes = [f"{HOST}:{ports.pop()}" for _ in range(3)]
        for index, route in enumerate(routes):
            cluster = {"name": "test", "listen": route, "routes": [f"nats://{r}" for r in routes]}
            cluster["no_advertise"] = not self._advertise
            config = {"server_name": f"node{index}", "cluster": cluster}
            # The shortest duration that is allowed. A node with few clients exits much sooner.
            config |= {"lame_duck_grace_period": "5s", "lame_duck_duration": "30s"}
            config |= self._broker.config | self._node_config(index)
            folder = self._folder / f"node{index}"
            folder.mkdir()
            self.nodes.append(Node(folder, ports.pop(), config, self._program))
        self._broker = _Nodes(self.nodes, self._broker.config)

    def _launch(self, tries):
        if not self.nodes:
            self._make_nodes()
        for node in self.nodes:
            node.start()

        async def create_streams(conn):
            # Without a leader this gets no answer, and is quicker to give up than a create.
            await jetstream.api(conn, "$JS.API.STREAM.NAMES", timeout=0.5)
            creating = (jetstream.ensure_stream(conn, config) for config in self._stream_configs())
            results = await asyncio.gather(*creating, return_exceptions=True)
            for result in results:
                if isinstance(result, BaseException):
                    raise result
            return True

        self._until(create_streams)
        self.heal()

    def _dialer(self, creds):
        dialer = super()._dialer(creds)
        return replace(dialer, others=tuple(url for url in self.urls if url != dialer.url))
