"""The checker passes a sound history, and catches a planted violation of each property."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.checker import Checker
from tests.faults.history import (
    Answered,
    Handled,
    Heartbeat,
    History,
    Injected,
    Issued,
    Journal,
    LargeReceived,
    LargeSent,
    LifecycleCall,
    NotFound,
    PostHandled,
    Rebound,
    ReportedOffline,
    Settled,
    Starved,
    StillOnline,
    TurnEnded,
    Unexpected,
    Usage,
    Withdrawn,
    first_number,
)
from tests.faults.report import summarise
from tests.faults.streams import StoredDm, StoredReply, StreamContents

PEER = "local.worker0"
DM = Settled("sender0", 0, "unicast", "ok", "yes", 1, deadline=9.0, open_at=1.9, at=2.0)
TASK = DM._replace(number=1, call="anycast")
ASK = DM._replace(number=2, call="ask", seq=0)
UNSENT = DM._replace(number=3, outcome="send-timeout", stored="no", seq=0, at=9.1)
UNSURE = DM._replace(number=4, outcome="outcome-unknown", stored="maybe", seq=0, at=9.1)
TURN = TurnEnded(5, "done", (11, 12, 13), began=15.0, at=18.0)
LIVE = [DM._replace(number=first_number(1) + n, call="live_post", seq=1 + n) for n in range(3)]
DURABLE = DM._replace(number=first_number(2), call="durable_post", seq=4)
#: What the first worker handled. The second handled the same.
SEEN = [PostHandled("worker0", 1.0, post.number, 2.0) for post in (*LIVE, DURABLE)]
START = LifecycleCall("worker0", "start", "ok", began=1.0, deadline=3.0, at=1.1)
BEATS = [Heartbeat(PEER, "idle", at / 2) for at in range(60)]
STOPPED = Usage("sender0", "stopped", threads=0, descriptors=0, objects=900, megabytes=3)
SOUND = [
    *(Issued(0, 5), DM, TASK, ASK, UNSENT, UNSURE, Answered(2, 2, "worker0", "worker0"), TURN),
    *(Handled(0, 1.5), Handled(1, 1.5), Handled(2, 1.5), LargeSent(0, 77), LargeReceived(0, 77)),
    *(*LIVE, DURABLE, *SEEN, *(post._replace(actor="worker1") for post in SEEN)),
    *(START, START._replace(actor="worker1"), *BEATS, STOPPED),
]
ROWS = [StoredDm(1, 0, True), StoredDm(2, 2, True), StoredDm(3, "an answer", False)]
REPLIES = [StoredReply(seq, 5, last=seq == 13) for seq in TURN.seqs]
STREAMS = StreamContents(ROWS, REPLIES, [], tasks_stored=1, posts_stored=4, leftover_consumers=[])

STALL = Injected("stall_link", "sender0", 16.0, 19.0)
WIPE = Injected("wipe_presence", "broker", 19.0, 19.2)
OFFLINE = ReportedOffline("sender0", PEER, 19.5)
CALLER_OFFLINE = OFFLINE._replace(actor="asker0")
REBIND = Rebound("asker0", 19.5)
REFUSED = UNSENT._replace(outcome="broker-error", deadline=30.0, open_at=19.1, at=19.1)
STOP = START._replace(call="stop", began=2.5, deadline=4.5, at=2.9)
RESTART = [STOP, START._replace(began=3.0, deadline=5.0, at=3.1)]


def broken(add=(), remove=(), **stored):
    events = [event for event in SOUND if event not in remove] + list(add)
    return set(Checker(History(events), STREAMS._replace(**stored)).violations())


def changed(event, *more, **fields):
    return {"remove": [event], "add": [event._replace(**fields), *more]}


def also_stored(key, acknowledged):
    return {"dms": [*ROWS, StoredDm(4, key, acknowledged)]}


UNKNOWN_PEER = changed(UNSENT, NotFound(3, PEER), outcome="unknown-peer", open_at=9.0)
#: For each set of properties, the changes to the sound history that violate just those.
PLANTED = {
    "nothing_lost": {
        "a DM left in the inbox": {
            "remove": [Handled(0, 1.5)],
            "dms": [StoredDm(1, 0, False), *ROWS[1:]],
        },
        "a task left in the queue": {"remove": [Handled(1, 1.5)], "queued_tasks": [1]},
    },
    "nothing_lost acknowledged_means_handled": {
        "a DM acknowledged unhandled": {"remove": [Handled(0, 1.5)]},
    },
    "nothing_lost acknowledged_means_handled stored_once": {
        "a task acknowledged unhandled": {"remove": [Handled(1, 1.5)]},
    },
    "acknowledged_means_handled": {
        "a DM with no receipt acknowledged unhandled": also_stored(4, True),
    },
    "stored_once": {
        "a receipt for a DM that is not stored": {"dms": ROWS[1:]},
        "a receipt with another's sequence": changed(DM, seq=2),
        "a question stored twice": also_stored(2, True),
        "an answer stored twice": also_stored("an answer", False),
        "a task stored twice": {"tasks_stored": 2},
        "a post stored twice": {"posts_stored": 5},
        "a receipt for a post that is not stored": {"posts_stored": 3},
        "two posts with one sequence": changed(DURABLE, seq=1),
    },
    "unsent_means_unstored": {
        "an unsent DM stored": also_stored(3, False),
        "an unsent task handled": changed(TASK, stored="no"),
        "an unsent post shown": changed(DURABLE, stored="no", seq=0) | {"posts_stored": 3},
    },
    "withdrawn_means_unhandled": {"a withdrawn task handled": {"add": [Withdrawn(1)]}},
    "answers_reach_their_askers": {
        "another question's answer": {"add": [Answered(2, 7, "workers", "worker0")]},
        "another role's answer": {"add": [Answered(2, 2, "responders", "worker0")]},
        "another peer's answer": {"add": [Answered(2, 2, "worker0", "worker1")]},
    },
    "turns_get_their_own_replies": {
        "a turn with another's reply": changed(TURN, seqs=(11, 12, 13, 14)),
        "a turn that misses its first reply": changed(TURN, seqs=(12, 13)),
        "a turn that ends early": changed(TURN, seqs=(11, 12)),
        "a turn that ends before its answer is sent": changed(TURN, seqs=(11, 12))
        | {"replies": REPLIES[:2]},
        "a turn with its replies out of order": changed(TURN, seqs=(12, 11, 13)),
        "a turn with a reply twice": changed(TURN, seqs=(11, 11, 12, 13)),
        "a turn whose end was guessed": changed(TURN, state="guessed"),
        "a failed turn with a gap": changed(TURN, state="failed", seqs=(12,)),
    },
    "durable_posts_reach_every_member": {"a durable post that one misses": {"remove": [SEEN[3]]}},
    "live_posts_have_no_gaps": {
        "a gap in the live posts": {"remove": [SEEN[1]]},
        "live posts that stop": {"remove": [SEEN[2]]},
        "a last start that gets no live post from a sender": {"remove": SEEN[:3]},
        "live posts out of order": changed(SEEN[1]),
    },
    "posts_are_handled_once": {"a post and its durable copy": {"add": [SEEN[3]]}},
    "large_messages_arrive_whole": {"a changed message": {"add": [LargeReceived(0, 78)]}},
    "every_call_settles": {
        "a future that never settles": {"remove": [UNSURE]},
        "a future that settles twice": {"add": [UNSURE]},
    },
    "errors_are_true": {
        "a running peer called unknown": UNKNOWN_PEER,
        "a send refused for a wipe": {
            "remove": [UNSENT],
            "add": [REFUSED, WIPE],
        },
        "an idle agent given up": changed(UNSURE, outcome="peer-failed"),
        "a passing refusal taken for final": changed(UNSENT, outcome="not-sent"),
    },
    "deadlines_hold": {
        "a late send": changed(UNSENT, open_at=10.0, at=10.0),
        "a late stop": {"add": [LifecycleCall("sender0", "stop", "ok", 3.0, 5.0, 6.0)]},
        "a late send while another process starves": changed(
            UNSENT, Starved("sender1", 9.0, 10.0), open_at=10.0, at=10.0
        ),
    },
    "live_peers_stay_online": {
        "blamed for our stall": {"add": [STALL, OFFLINE]},
        "blamed for a frozen broker": {
            "add": [STALL._replace(kind="freeze_broker"), OFFLINE],
            "remove": BEATS[33:38],
        },
        "blamed long after it was killed and came back": {
            "add": [STALL, OFFLINE, Injected("kill_worker", "worker0", 5.0, 5.2)]
        },
        "blamed by a caller for a brief freeze": {
            "add": [WIPE._replace(kind="freeze_broker"), CALLER_OFFLINE, REBIND]
        },
        "blamed for a caller's stall": {
            "add": [STALL._replace(target="asker0"), CALLER_OFFLINE, REBIND]
        },
        "blamed for a wipe": {"add": [WIPE, OFFLINE, REBIND._replace(actor="sender0")]},
        "blamed for a wipe by a caller whose watch was not silent": {"add": [WIPE, CALLER_OFFLINE]},
    },
    "silent_peers_go_offline": {"a dead peer shown": {"add": [StillOnline("asker0", "sender1")]}},
    "resources_return": {
        "a leaked thread": changed(STOPPED, threads=1),
        "a leaked socket": changed(STOPPED, descriptors=1),
        "leaked objects": changed(STOPPED, objects=50_000),
        "leaked buffers": changed(STOPPED, phase="idle", megabytes=200),
        "a leaked consumer": {"leftover_consumers": ["CHAT_main.history"]},
    },
    "nothing_breaks": {"a foreign exception": {"add": [Unexpected("asker0", "KeyError")]}},
}
ALLOWED = {
    "a task that its sender withdrew": {"remove": [Handled(1, 1.5)], "add": [Withdrawn(1)]},
    "a sound history": {},
    "a message handled twice": {"add": [Handled(0, 3.0)]},
    "an unconfirmed DM that was stored": {"add": [Handled(4, 3.0)]} | also_stored(4, True),
    "a failed turn with its first reply": changed(TURN, state="failed", seqs=(11,)),
    "an offline agent given up": changed(
        UNSURE, ReportedOffline("asker0", "local.agent", 9.0), outcome="peer-failed"
    ),
    "a question that is answered again": {"replies": [*REPLIES, StoredReply(14, 5, last=True)]},
    "a live post that is made during a restart": {
        "remove": SEEN[1:3],
        "add": [*RESTART, SEEN[2]._replace(session=3.0, at=4.0)],
    },
    "a stop that ends the reading of a gap": {
        "remove": SEEN[1:3],
        "add": [*RESTART, SEEN[2]._replace(at=2.6)],
    },
    "a durable post that comes again after a restart": {
        "add": [*RESTART, SEEN[3]._replace(session=3.0, at=4.0)],
    },
    "a late send in a starved process": changed(
        UNSENT, Starved("sender0", 9.0, 9.9), open_at=10.0, at=10.0
    ),
    "a settled future that is noticed late": changed(UNSENT, at=12.0),
    "a silent peer called unknown": UNKNOWN_PEER | {"remove": [UNSENT, *BEATS[12:19]]},
    "a stopped peer whose goodbye the auditor missed": {
        "add": [STALL, OFFLINE, LifecycleCall("worker0", "stop", "ok", 19.4, 21.4, 19.6)],
    },
    "a silent peer called offline": {"add": [STALL, OFFLINE], "remove": BEATS[33:38]},
    "a silent peer whose last heartbeat reached the auditor late": {
        "add": [OFFLINE, Heartbeat(PEER, "idle", 18.2, delay=0.8)],
        "remove": BEATS[35:40],
    },
    "a peer that was killed just before the broker froze": {
        "add": [
            Injected("kill_worker", "worker0", 16.6, 16.8),
            Injected("freeze_broker", "broker", 17.0, 19.0),
            OFFLINE,
        ],
        "remove": BEATS[34:40],
    },
    "a peer that said goodbye": {"add": [STALL, OFFLINE, Heartbeat(PEER, "offline", 16.2)]},
    "a caller that rebinds to an empty bucket": {"add": [WIPE, CALLER_OFFLINE, REBIND]},
    "a caller that finds every row expired": {
        "add": [STALL._replace(kind="freeze_broker"), CALLER_OFFLINE, REBIND]
    },
    "a done task that a restarted broker stores again": {
        "add": [Injected("kill_broker", "broker", 1.6, 1.9)],
        "tasks_stored": 2,
    },
}


@pytest.mark.parametrize(
    ("properties", "case"), [(names, case) for names, cases in PLANTED.items() for case in cases]
)
def test_a_planted_violation_is_caught(properties, case):
    assert broken(**PLANTED[properties][case]) == set(properties.split())


@pytest.mark.parametrize("case", ALLOWED)
def test_what_the_promises_allow_passes(case):
    assert broken(**ALLOWED[case]) == set()


def test_the_report_counts_duplicates_and_times_brief_outages_and_failovers():
    faults = [
        Injected("kill_broker", "broker", 3.0, 4.0),
        Injected("kill_broker", "broker", 5.0, 11.0),
        Injected("kill_leader", "DM", 0.5, 0.75),
        Injected("kill_leader", "CHAT", 0.25, 0.5),
    ]
    report = summarise(
        History([*SOUND, *faults, Handled(0, 4.25), Handled(0, 13.0)]), STREAMS, auth=False
    )
    assert (report.messages.total(), report.duplicates) == (7, 2)
    assert (report.recoveries, report.failovers) == ([0.25], [1.5])


def test_a_journal_is_read_back_without_its_torn_last_line(tmp_path):
    journal = Journal(tmp_path, "sender0")
    for event in (DM, TURN, Unexpected("sender0", "two\nlines\twith a tab"), Handled(7, 1.0)):
        journal.note(event)
    journal.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    history = History.read(tmp_path)
    assert history[Settled] == [DM]
    assert history[TurnEnded] == [TURN]
    assert history[Unexpected] == [Unexpected("sender0", "two | lines\twith a tab")]
    assert history[Handled] == []


SIBLING_STALL = STALL._replace(target="asker1")


@pytest.mark.parametrize(
    ("seqs", "cause", "is_allowed"),
    [
        ((12, 13), SIBLING_STALL, True),
        ((12, 13), Starved("asker1", 16.0, 17.0), True),
        ((12, 13), STALL, False),
        ((12, 13), SIBLING_STALL._replace(began=1.0, at=4.0), False),
        ((11, 12), SIBLING_STALL, False),
        ((12, 11, 13), SIBLING_STALL, False),
        ((12, 13, 14), SIBLING_STALL, False),
    ],
)
def test_under_credentials_a_stream_may_skip_only_progress_that_is_held_up(seqs, cause, is_allowed):
    checker = Checker(History([TURN._replace(seqs=seqs), cause]), STREAMS, auth=True)
    assert (not list(checker.turns_get_their_own_replies())) == is_allowed
    assert len(checker.streams_with_gaps) == is_allowed


def test_the_meter_overlooks_one_descriptor_of_a_passing_file_and_no_more(tmp_path):
    path = str(tmp_path.resolve() / "creds")
    program = f"""
from tests.faults.monitor import ResourceMeter
meter = ResourceMeter("me")
files = [open({path!r}, "w") for _ in range(2)]
print(meter.usage("idle", [{path!r}]).descriptors, meter.usage("stopped").descriptors)
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root) == b"1 2\n"
