import inspect
import pickle

import pytest

import cotal_sync
from cotal_sync import errors

ERRORS = [
    cls for _, cls in inspect.getmembers(errors, inspect.isclass) if issubclass(cls, Exception)
]


def test_every_error_has_one_root_its_own_code_and_a_place_in_the_drawn_tree():
    assert all(issubclass(cls, cotal_sync.CotalError) for cls in ERRORS)
    assert len({cls.code for cls in ERRORS}) == len(ERRORS)
    assert all(cls.__name__ in errors.__doc__ and cls.__name__ in dir(cotal_sync) for cls in ERRORS)


@pytest.mark.parametrize("cls", ERRORS)
def test_an_error_keeps_its_details_on_the_way_back_from_a_process_pool(cls):
    copy = pickle.loads(pickle.dumps(cls("why", subject="a.b")))
    assert (type(copy), str(copy), copy.subject) == (cls, "why", "a.b")


def test_timeouts_are_caught_as_the_builtin():
    assert issubclass(cotal_sync.NoReplyError, TimeoutError)
    assert issubclass(cotal_sync.SendTimeoutError, TimeoutError)
