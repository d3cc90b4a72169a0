"""With no link and no servers, an endpoint finds its mesh as Cotal's command line does."""

import json
import shutil
import socket
import sys

import pytest

from cotal_sync import CotalEndpoint, connect
from cotal_sync.errors import CredentialError, MeshNotFoundError, TlsError
from tests.support import Seen, echo, on_both_meshes
from tests.support.home import make_home


@pytest.fixture
def home(tmp_path, monkeypatch):
    return make_home(tmp_path, monkeypatch)


@pytest.fixture
def stopped_server():
    """An address that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"nats://127.0.0.1:{held.getsockname()[1]}"


def found(**options):
    return CotalEndpoint(name="web", **options).space


@on_both_meshes
@pytest.mark.mesh(space="my shop")
def test_a_name_is_all_that_it_takes(mesh, home, cleanup):
    home.up(mesh)
    minted = mesh.auth and home.mint(mesh, "web_app", role="critic", read=["news"])
    mesh.peer("bob", "hello")
    with connect(name="web-app") as web:
        web.on_dm(echo)
        assert (web.space, web.ask("bob", "hi").text) == ("my shop", "hello")
        assert not minted or (web.id, web.card.role) == (minted.id, "critic")
    caller = CotalEndpoint.from_env(name="web-app")
    cleanup.callback(caller.stop)
    posts = Seen()
    caller.tap(lambda subject, post: posts(post), channel="news")
    mesh.endpoint("ann").multicast("news", "extra")
    assert posts.wait()[0].text == "extra"


def test_the_option_then_the_selection_then_the_project_decide(mesh, home, monkeypatch):
    one = home.up(mesh, space="one")
    home.up(mesh, space="two")
    with pytest.raises(MeshNotFoundError, match=r"pass space=.*'one' \(nats://.*'two' \("):
        found()
    assert found(space="two") == "two"
    monkeypatch.setenv("COTAL_SPACE", "one")
    assert CotalEndpoint.from_env(name="web").space == "one"
    with pytest.raises(MeshNotFoundError, match=r"no mesh has the space 'three'.*'one'"):
        found(space="three")

    home.use("two")
    assert found() == "two"
    (one / "src").mkdir()
    (home.base / "shortcut").symlink_to(one / "src")
    monkeypatch.chdir(home.base / "shortcut")
    assert found() == "one"  # A project's own running mesh outranks a selection made elsewhere.
    (home.path / "current-mesh").unlink()
    assert found() == "one"


def test_a_project_is_never_given_another_projects_mesh(mesh, home, monkeypatch):
    home.up(mesh, space="other")
    monkeypatch.chdir(home.up(mesh))
    home.record("main").write_text("{")
    for _ in range(2):
        with pytest.raises(MeshNotFoundError, match=r"project .* has no mesh.*'other'.*damaged"):
            found()
        home.use("other")


def test_a_project_whose_mesh_is_down_is_not_given_the_selected_one(
    mesh, home, monkeypatch, stopped_server
):
    home.up(mesh, space="other")
    home.use("other")
    root = home.up(mesh, server=stopped_server)
    monkeypatch.chdir(root)
    with pytest.raises(MeshNotFoundError, match=r"'main' .* is not running; run `cotal up`"):
        found()
    assert found(space="other") == "other"

    home.record("main").unlink()
    assert found() == "other"  # A folder that only holds personas has no mesh of its own.
    for left_by_cotal_down in (root / ".cotal/server-open.conf", root / ".cotal/auth/server.conf"):
        left_by_cotal_down.parent.mkdir(exist_ok=True)
        left_by_cotal_down.touch()
        with pytest.raises(MeshNotFoundError, match=r"project .* has no mesh"):
            found()
        left_by_cotal_down.unlink()


def test_only_a_selection_among_them_chooses_between_a_projects_meshes(mesh, home, monkeypatch):
    root = home.up(mesh, space="one")
    home.up(mesh, space="two", root=str(root))
    home.up(mesh, space="other")
    monkeypatch.chdir(root)
    home.use("other")
    with pytest.raises(MeshNotFoundError, match="not clear which mesh"):
        found()
    home.use("two")
    assert found() == "two"


def test_the_home_is_where_cotal_keeps_it_on_each_system(mesh, home, monkeypatch):
    home.up(mesh)
    monkeypatch.setenv("LOCALAPPDATA", str(home.base))

    def found_on(platform):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            endpoint = CotalEndpoint(name="web", store=":memory:")
        return endpoint.space

    assert found_on("darwin") == "main"
    home.path.rename(home.base / "Cotal")
    assert found_on("win32") == "main"


def test_nothing_is_read_until_the_first_use_and_a_failed_search_is_repeated(
    mesh, home, monkeypatch, cleanup
):
    web = CotalEndpoint(name="web")
    cleanup.callback(web.stop)
    assert repr(web) == "<CotalEndpoint 'web', not started>"
    with pytest.raises(MeshNotFoundError, match=r"run `cotal up`.*servers=.*meshes': none"):
        web.multicast("news", "hi")
    assert "cotal up" in web.health()["problems"][0]
    home.up(mesh)
    monkeypatch.setenv("COTAL_HOME", str(home.base / "elsewhere"))
    assert web.multicast("news", "hi").seq == 1
    with pytest.raises(MeshNotFoundError, match="elsewhere"):
        found()


def test_a_stale_record_is_passed_over_unless_it_was_chosen(mesh, home, stopped_server):
    home.up(mesh, space="old", server=stopped_server)
    with pytest.raises(MeshNotFoundError, match=r"no mesh was found running.*'old'.*stopped"):
        found()
    home.up(mesh)
    assert found() == "main"
    home.use("old")
    with pytest.raises(MeshNotFoundError, match=r"'old' .* is not running; run `cotal up`"):
        found()
    home.record("old").unlink()
    with pytest.raises(MeshNotFoundError, match="`cotal use` selected, 'old'"):
        found()


def test_records_are_read_as_windows_saves_them_and_under_older_names(mesh, home):
    home.up(mesh, space="other")
    home.up(mesh)
    how = {"encoding": "utf-8-sig", "newline": "\r\n"}
    record = home.record("main")
    record.with_name("main.json").write_text(f"\n{record.read_text()}\n\n", **how)
    record.unlink()
    (home.path / "current-mesh").write_text("\nmain\n\n", **how)
    assert found() == "main"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (b'{"space": "ma', "truncated"),
        (b"{'space': 'main'}", "JSON is malformed"),
        (b"[]", "Expected `object`"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b" " * 2_000_000, "over the limit"),
        ({"server": None}, "Expected `str`.*server"),
        ({"server": ", "}, "no server"),
        ({"server": "nats://:1"}, "should look like nats://host"),
        ({"server": "nats://hunter2@localhost:1"}, "may not hold a login"),
        ({"root": "."}, "absolute"),
        ({"mode": "future"}, "mode"),
        ({"tlsRequired": "yes"}, "tlsRequired"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_record_is_named_and_never_makes_another_the_only_one(home, content, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = f"nats://127.0.0.1:{listener.getsockname()[1]}"
        whole = {"space": "whole", "server": server, "root": str(home.base), "mode": "open"}
        home.record("whole").write_text(json.dumps(whole))
        if isinstance(content, dict):
            content = json.dumps(whole | {"space": "main"} | content).encode()
        home.record("main").write_bytes(content)
        with pytest.raises(MeshNotFoundError, match=rf"6d61696e.json' is damaged.*{cause}") as e:
            found()
        assert "hunter2" not in str(e.value)
        assert found(space="whole") == "whole"


def test_a_record_that_requires_tls_cannot_be_overruled(mesh, home):
    home.up(mesh, tlsRequired=True)
    with pytest.raises(TlsError):
        connect(name="web", tls=False)


@pytest.mark.mesh(auth=True)
def test_missing_creds_are_explained_and_a_managed_agents_are_left_alone(mesh, home):
    root = home.up(mesh)
    desk = home.mint(mesh, "desk")
    home.mint(mesh, "web." + "a" * 26)
    with pytest.raises(CredentialError, match=r"it has 'desk'\); run `cotal auth mint web --prov"):
        found()
    desk.path.rename(root / ".cotal/auth/creds/web.creds")
    assert CotalEndpoint(name="web").id == desk.id
    shutil.rmtree(root)
    with pytest.raises(CredentialError, match="is gone"):
        found()
    home.up(mesh, mode="user")
    with pytest.raises(CredentialError, match=r"signed-in users.*bearer="):
        found()


@pytest.mark.mesh(auth=True, space="my shop")
@pytest.mark.violates_permissions
def test_the_space_defaults_to_the_credentials(mesh, home, monkeypatch):
    home.up(mesh)
    home.up(mesh, space="other")
    home.use("other")
    creds = mesh.mint()
    bearer = mesh.bearer()
    mesh.peer("bob", "hello")
    bob = mesh.endpoint("ann").wait_for_peer("bob").card.id
    for login in (
        {"creds": creds},
        {"creds": lambda: creds.text},
        {"bearer": bearer, "sentinel_creds": bearer.sentinel_creds},
    ):
        for servers in (mesh.url, None):
            with connect(name="web", servers=servers, **login) as web:
                assert web.ask(bob, "hi").text == "hello"
                assert servers or web.space == "my shop"
    monkeypatch.setenv("COTAL_SERVERS", mesh.url)
    assert CotalEndpoint.from_env(name="web", creds=creds).space == "my_shop"
