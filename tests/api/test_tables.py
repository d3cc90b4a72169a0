"""The tables that reads return, as HTML and as records."""

import pickle
import subprocess
import sys
from datetime import datetime, timezone
from html.parser import HTMLParser

import pandas
import pytest

from cotal_sync import (
    ChannelConfig,
    ChannelInfo,
    ChannelList,
    History,
    PresenceView,
    Roster,
    UsageError,
    values,
)
from cotal_sync._notebook import markup
from cotal_sync._wire.messages import read_message
from cotal_sync._wire.presence import read_presence
from tests.support.wire import envelope, presence_row

CURRENT = PresenceView("current")
NOW = 1_800_000_000_000
HOSTILE = '"></td><script>alert(1)</script><img src=x onerror=y>&amp;'


class Page(HTMLParser):
    """What a browser would make of the HTML: its tags, its caption and the text of its cells."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.caption, self.rows = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, text):
        if self.rows:
            self.rows[-1][-1] += text
        else:
            self.caption += text


def history(*posts, complete=True, skipped=0):
    return History(tuple(map(read_message, posts)), "general", complete, skipped)


def test_peers_text_stays_text_in_every_table():
    row = presence_row(name=HOSTILE, activity=HOSTILE, condition={"code": HOSTILE})
    row["card"]["role"] = HOSTILE
    post = envelope(HOSTILE, channel=HOSTILE) | {"from": {"id": "local.a", "name": HOSTILE}}
    info = ChannelInfo(HOSTILE, 1, "live", True, None, ChannelConfig(description=HOSTILE))
    shown = {4: Roster([row], CURRENT), 3: history(post), 2: ChannelList((info,))}
    for count, table in shown.items():
        page = Page(table._repr_html_())
        assert page.tags <= {"div", "b", "span", "table", "thead", "tbody", "tr", "th", "td"}
        assert page.rows[1].count(HOSTILE) == count


def test_odd_and_long_text_is_tamed_and_other_parts_are_shown():
    data = envelope(parts=[{"kind": "data", "data": {"n": 1}}, {"kind": "com.example.thing"}])
    html = history(envelope("a\x1b\u202e\ud800\nb"), envelope("x" * 10**6), data)._repr_html_()
    texts = [row[-1] for row in Page(html).rows[1:]]
    assert texts == ["a\ufffd\ufffd\ufffd\nb", "x" * 500 + "…", '{"n": 1}\n[com.example.thing]']


def test_the_roster_shows_ages_and_puts_offline_peers_last():
    busy = presence_row(
        "local.zed",
        status="working",
        statusSince=NOW - 125_000,
        activity="reading",
        activitySince=NOW - 5_000,
        activeAt=NOW - 7_200_000,
        condition={"code": "rate_limit", "since": NOW - 3 * 86_400_000},
    )
    gone, ahead = presence_row("local.abe", status="offline"), presence_row(statusSince=NOW + 9000)
    page = Page(markup.roster(Roster([gone, busy, ahead], CURRENT), CURRENT, NOW))
    assert page.caption == "Roster 3 peers"
    assert page.rows[1:] == [
        ["raw", "", "● idle 0s", "", "", ""],
        ["zed", "", "● working 2m", "reading 5s", "2h ago", "rate_limit 3d"],
        ["abe", "", "● offline", "", "", ""],
    ]


def test_the_roster_says_what_each_peer_can_do():
    able = presence_row("local.able")
    skills = [{"id": "a", "name": "review"}, {"id": "b", "name": HOSTILE}]
    able["card"] |= {"description": HOSTILE, "skills": skills}
    roster = Roster([able, presence_row("local.plain")], CURRENT)
    cells = [row[-1] for row in Page(roster._repr_html_()).rows]
    assert cells == ["can do", f"{HOSTILE} skills: review, {HOSTILE}", ""]
    assert [(record["description"], record["skills"]) for record in roster.records()] == [
        (HOSTILE, f"review, {HOSTILE}"),
        (None, None),
    ]


def test_a_roster_builds_only_the_rows_that_are_looked_at_and_is_still_a_value(monkeypatch):
    built = []
    monkeypatch.setattr(
        values, "read_presence", lambda row: built.append(row) or read_presence(row)
    )
    roster = Roster([presence_row(f"local.{name}") for name in "cab"], CURRENT)
    assert (len(roster), built) == (3, [])
    assert (roster[-1].card.name, roster[2] is roster[-1], len(built)) == ("c", True, 1)
    assert [peer.card.name for peer in roster[::-1]] == list("cba")
    assert len(built) == 3
    with pytest.raises(IndexError):
        roster[3]
    eager = Roster(tuple(roster), CURRENT)
    assert roster == eager == pickle.loads(pickle.dumps(roster))
    assert (hash(roster), repr(roster), roster.rows) == (hash(eager), repr(eager), eager.rows)


def test_a_table_says_how_far_to_trust_it():
    assert "stale for 1m" in Page(markup.roster([], PresenceView("stale", NOW - 61e3), NOW)).caption
    assert "unpopulated" in Page(markup.roster([], PresenceView("unpopulated"), NOW)).caption
    caption = Page(history(envelope(), complete=False, skipped=2)._repr_html_()).caption
    assert caption == "#general 1 post · older posts exist · 2 unreadable skipped"


def test_a_huge_roster_does_not_bloat_the_notebook():
    roster = Roster([presence_row(f"local.p{n}") for n in range(1000)], CURRENT)
    page = Page(roster._repr_html_())
    assert (page.caption, len(page.rows)) == ("Roster 1000 peers, 200 shown", 201)
    assert repr(roster).count("Presence(") == 20 and "980 more" in repr(roster)
    assert len(roster.records()) == 1000


@pytest.mark.parametrize("stamp", [-1, 1e300, 10**400, "soon", None])
def test_a_stamp_that_is_no_time_spoils_neither_the_table_nor_the_column(stamp):
    rows = [presence_row("local.a", statusSince=NOW), presence_row("local.b", statusSince=stamp)]
    roster, posts = Roster(rows, CURRENT), history(envelope(ts=NOW), envelope(ts=stamp))
    for table, column in ((roster, "status_since"), (posts, "ts")):
        assert len(Page(table._repr_html_()).rows) == 3
        times = pandas.DataFrame(table.records())[column]
        assert str(times.dt.tz) == "UTC" and times[1] is pandas.NaT
        assert times[0] == datetime(2027, 1, 15, 8, tzinfo=timezone.utc)


def test_real_reads_make_flat_frames(mesh):
    mesh.set_channel("general", description="Talk", replay_window="2h")
    alice = mesh.connect("alice", role="critic")
    alice.multicast("general", "hi", data={"n": 1})
    alice.wait_for_presence_snapshot(30)
    reads = mesh.endpoint("b").roster(), alice.channel_history("general"), alice.list_channels()
    peer, post, channel = (pandas.DataFrame(table.records()).iloc[0] for table in reads)
    assert (peer["name"], peer["role"], peer["status"]) == ("alice", "critic", "idle")
    assert (post["sender_id"], post["text"], post["data"]) == (alice.id, "hi", {"n": 1})
    assert peer["started_at"] <= post["ts"] <= datetime.now(timezone.utc)
    assert list(channel[["messages", "replay_window", "description"]]) == [1, 7200, "Talk"]
    for table in reads:
        assert all(map(pandas.api.types.is_scalar, (table.records()[0] | {"data": 0}).values()))


@pytest.mark.mesh(token="hunter2")
def test_an_endpoint_describes_itself_in_every_state_without_its_secret(mesh):
    def facts():
        assert "hunter2" not in alice._repr_html_() + repr(alice)
        return dict(Page(alice._repr_html_()).rows[1:])

    alice = mesh.endpoint("<alice>", role="critic", channels=["general"])
    assert facts()["state"] == "not started"
    alice.roster()
    assert facts()["state"] == "caller, connected"
    alice.start()
    assert facts().items() >= {"id": alice.id, "channels": "general", "server": mesh.url}.items()
    assert Page(alice._repr_html_()).caption.strip() == "Endpoint <alice>"
    alice.stop()
    assert facts()["state"] == "stopped"


def test_a_live_display_needs_a_notebook_and_nothing_needs_ipython_or_pandas(mesh):
    alice = mesh.endpoint("alice")
    for show in (alice.live_roster, lambda: alice.live_channel("general")):
        with pytest.raises(UsageError, match="needs a notebook"):
            show()
    assert alice.health()["state"] == "idle"
    script = (
        f"import sys, cotal_sync; cotal_sync.connect({mesh.link!r}, name='a').roster().records()\n"
        "assert not {'IPython', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
