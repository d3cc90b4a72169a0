import pytest

from cotal_sync._nats.client import BrokerLogin, Server
from cotal_sync._nats.tls import Tls
from cotal_sync.testing._broker import free_port
from tests.support import MAX_WAIT
from tests.support.tls import Certificates


@pytest.fixture
def certificates(tmp_path):
    return Certificates(tmp_path)


@pytest.fixture(params=["nats", "tls", "tls-first", "ws", "wss"])
def listener(request, make_mesh, certificates):
    """A broker, and the server and login that reach it by each kind of link."""
    scheme = request.param.removesuffix("-first")
    port = free_port()
    secure = scheme in ("tls", "wss")
    config = {"tls": certificates.config} if secure else {}
    if request.param == "tls-first":
        config["tls"] = certificates.config | {"handshake_first": True}
    if scheme.startswith("ws"):
        where = {"host": "127.0.0.1", "port": port, "handshake_timeout": MAX_WAIT}
        config = {"websocket": where | (config or {"no_tls": True})}
    mesh = make_mesh(token="s3cret", config=config)
    url = f"{scheme}://127.0.0.1:{port if 'websocket' in config else mesh.port}"
    tls = Tls(secure and certificates.context)
    tls.handshake_first = request.param == "tls-first"  # As at a reconnect, which need not guess.
    return mesh, Server(url), BrokerLogin("a", tls, token="s3cret")
