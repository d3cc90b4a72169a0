import contextlib
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire.links import MAX_LINK, JoinLink, meets_floor, parse_link, parse_server

H = "nats://h:4222"


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("cotal://h/main", JoinLink(H, "main", False, ())),
        (" COTALS://H:443/main/more\r\n", JoinLink("nats://h:443", "main", True, ())),
        ("cotal://[::1]:5/my%20space", JoinLink("nats://[::1]:5", "my space", False, ())),
        ("cotal://h/s?channel=a,%20b.*%20,,", JoinLink(H, "s", False, ("a", "b.*"))),
        ("cotal://h/s?channel=a&channels=b", JoinLink(H, "s", False, ("b",))),
        ("cotal://h/s?channel=a&channels=", JoinLink(H, "s", False, ())),
        ("cotal://t%40k@h/s", JoinLink(H, "s", False, (), token="t@k")),
        ("cotal://tok:@h/s", JoinLink(H, "s", False, (), token="tok")),
        ("cotal://me:p%2Fw:+@h/s", JoinLink(H, "s", False, (), "me", "p/w:+")),
    ],
)
def test_a_link_gives_its_server_space_login_and_channels(link, expected):
    assert parse_link(link) == expected


@pytest.mark.parametrize(
    ("link", "complaint"),
    [
        ("nats://hunter2@h:4222", "servers="),
        ("cotal://hunter2@h", "no space"),
        ("cotal://hunter2@h/%20", "no space"),
        ("cotal://hunter2@/main", "host"),
        ("cotal://hunter2@h:0/main", "port"),
        ("cotal://hunter2@h:99999/main", "port"),
        ("cotal://me:hunter2/x@h/main", "port"),
        ("cotal://hunter2/x@h/main", "percent-encode"),
        ("cotal://hunter2%ff@h/main", "not UTF-8"),
        ("cotal://hunter2@h/main?channel=a b", "channel"),
        pytest.param("cotal://hunter2@" + "h." * 200 + "h/main", "host", id="long host"),
        pytest.param("cotal://hunter2@h/" + "s" * MAX_LINK, "limit", id="long link"),
    ],
)
def test_a_bad_link_is_refused_without_showing_its_secret(link, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        parse_link(link)
    assert "hunter2" not in repr(caught.value)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_login_survives_percent_encoding(user, password):
    link = parse_link(f"cotal://{quote(user, safe='')}:{quote(password, safe='')}@h/s")
    assert (link.user, link.password) == (user, password)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("h", H),
        (" h:5 ", "nats://h:5"),
        ("nats://h/", H),
        ("tls://[::1]", "tls://[::1]:4222"),
        ("ws://h", "ws://h:80"),
        ("wss://h/nats", "wss://h:443/nats"),
    ],
)
def test_a_server_url_gets_its_scheme_and_port(text, url):
    assert parse_server(text) == url


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nats://me:hunter2@h", "login"),
        ("cotal://hunter2@h/main", "starts with"),
        ("nats://h/main", "space="),
        ("wss://h/?key=hunter2", "only the broker"),
        ("", "host"),
    ],
)
def test_a_bad_server_url_is_refused(text, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        parse_server(text)
    assert "hunter2" not in str(caught.value)


pieces = st.sampled_from(["h", "::1", "4222", "channel=", "%41", *"@:/?#[]%,.* \n\0"]) | st.text()


@given(st.sampled_from(["cotal://", "cotals://h/", "ws://", ""]), st.lists(pieces).map("".join))
def test_any_text_gives_a_usable_server_or_a_value_error(start, rest):
    servers = []
    for parse in (parse_server, lambda text: parse_link(text).server):
        with contextlib.suppress(ValueError):
            servers.append(parse(start + rest))
    assert [parse_server(server) for server in servers] == servers


def test_the_broker_floor_is_two_twelve():
    assert all(map(meets_floor, ["2.12.0", "v2.12.1-RC.1", "2.100.0", "3.0.0"]))
    assert not any(map(meets_floor, ["2.11.9", "2.9.25", "1.99.0", "2.12", "dev", None]))
