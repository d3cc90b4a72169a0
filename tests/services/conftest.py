import pytest

from tests.support import MAX_WAIT
from tests.support.services import ScriptedService, scripted_manager


@pytest.fixture
def caller(mesh):
    return mesh.endpoint("caller", timeout=MAX_WAIT)


@pytest.fixture
def billing(wire):
    return ScriptedService(wire, "billing", {"refund": {}})


@pytest.fixture
def manager(wire):
    return scripted_manager(wire)
