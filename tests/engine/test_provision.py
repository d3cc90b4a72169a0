"""The configs are spelled out here as upstream sends them, sharing nothing with the product."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import MAX_WAIT

SECOND = 10**9
BASE = {
    "retention": "limits",
    "storage": "file",
    "discard": "old",
    "compression": "none",
    "max_consumers": -1,
    "max_msgs": -1,
    "max_bytes": -1,
    "max_msgs_per_subject": -1,
    "max_msg_size": -1,
    "max_age": 0,
    "num_replicas": 1,
    "duplicate_window": 120 * SECOND,
    "consumer_limits": {},
    "no_ack": False,
    "allow_direct": False,
    "mirror_direct": False,
    "discard_new_per_subject": False,
    "allow_rollup_hdrs": False,
    "deny_delete": False,
    "deny_purge": False,
    "sealed": False,
}
KV = {"max_msgs_per_subject": 1, "discard": "new", "allow_direct": True, "allow_rollup_hdrs": True}
CHAT = {"max_msgs_per_subject": 1000, "allow_direct": True}
INBOX = {"max_msgs_per_subject": 1000, "duplicate_window": 7200 * SECOND}
PRESENCE = {"storage": "memory", "max_age": 6 * SECOND, "duplicate_window": 6 * SECOND}
STREAMS = {
    name: BASE | {"name": name, "subjects": [subject]} | changes
    for name, subject, changes in [
        ("CHAT_main", "cotal.main.chat.>", CHAT),
        ("DM_main", "cotal.main.inst.>", {}),
        ("TASK_main", "cotal.main.svc.>", {"retention": "workqueue"}),
        ("INBOX_main", "cotal.main.dinbox.>", INBOX),
        ("DLV_main", "cotal.main.dlv.>", INBOX),
        ("EVP_main", "cotal.main.evp.>", CHAT),
        ("KV_cotal_presence_main", "$KV.cotal_presence_main.>", KV | PRESENCE),
        ("KV_cotal_channels_main", "$KV.cotal_channels_main.>", KV),
    ]
}
UID = "u" * 26


def durable(name, subject, **changes):
    config = {"durable_name": name, "filter_subject": subject, "deliver_policy": "all"}
    return config | {"ack_policy": "explicit", "ack_wait": 60 * SECOND} | changes


def inbox(actor, **changes):
    name, subject = f"dm_local-{actor}-{UID}", f"cotal.main.inst.local.{actor}.>"
    return durable(name, subject, inactive_threshold=600 * SECOND, **changes)


def create_consumer(wire, stream, config):
    operation = f"CONSUMER.CREATE.{stream}.{config['durable_name']}.{config['filter_subject']}"
    return wire.api(operation, {"stream_name": stream, "config": config, "action": "create"})


def test_upstreams_creates_are_accepted_after_ours(mesh, wire):
    # Our default threshold is longer. Upstream keeps an inbox that it finds, so the two may differ.
    fixed = {"lifecycle_uid": UID, "inactive_threshold": 600}
    first = mesh.connect("first", role="reviewer", actor="first", **fixed)
    first.unicast("local.second", "from before it existed")
    mesh.connect("second", actor="second", **fixed)
    assert set(wire.api("STREAM.NAMES")["streams"]) == STREAMS.keys()
    before = wire.consumers("DM") + wire.consumers("TASK")

    answers = [wire.api(f"STREAM.CREATE.{name}", config) for name, config in STREAMS.items()]
    later = {"deliver_policy": "by_start_sequence", "opt_start_seq": 2}
    role = durable("svc_reviewer", "cotal.main.svc.reviewer.>")
    answers += [
        create_consumer(wire, "DM_main", inbox("first")),
        create_consumer(wire, "DM_main", inbox("second", **later)),
        create_consumer(wire, "TASK_main", role),
    ]
    assert [answer.get("error") for answer in answers] == [None] * 11
    assert [answer["name"] for answer in answers[-3:]] == [info["name"] for info in before]
    assert wire.consumers("DLV") == []

    # The broker does compare them.
    changed = wire.api("STREAM.CREATE.TASK_main", STREAMS["TASK_main"] | {"deny_delete": True})
    assert changed["error"]["err_code"] == 10058
    changed = create_consumer(wire, "TASK_main", role | {"ack_wait": SECOND})
    assert changed["error"]["err_code"] == 10148


def test_what_exists_is_used_as_it_is(mesh, proxy, wire):
    for name, config in STREAMS.items():
        wire.api(f"STREAM.CREATE.{name}", config | {"max_age": 86400 * SECOND})
    create_consumer(wire, "DM_main", inbox("bob", ack_wait=7 * SECOND))
    create_consumer(wire, "TASK_main", durable("svc_r", "cotal.main.svc.r.>", max_deliver=9))
    wire.dm("local.bob", "sent while away")

    bob = mesh.connect("bob", role="r", actor="bob", lifecycle_uid=UID, servers=proxy.url)
    bob.reconnect()
    assert bob.receive(MAX_WAIT).text == "sent while away"
    changes = ("STREAM.CREATE", "STREAM.UPDATE", "STREAM.DELETE")
    changes += ("CONSUMER.CREATE.DM", "CONSUMER.CREATE.TASK", "CONSUMER.DURABLE")
    assert proxy.published(tuple(f"$JS.API.{change}" for change in changes)) == []


def test_endpoints_that_race_to_set_up_a_space_all_start(mesh, wire):
    with ThreadPoolExecutor(8) as pool:
        peers = list(pool.map(lambda n: mesh.connect(f"p{n}", role="r"), range(8)))
    assert [peer.health()["problems"] for peer in peers] == [[]] * 8
    assert (len(wire.consumers("DM")), len(wire.consumers("TASK"))) == (8, 1)
