"""The answer to a plane liveness probe."""

from __future__ import annotations

from attrs import frozen

from cotal_sync._wire import jsontext
from cotal_sync.errors import BadMessageError

PLANES = ("manager", "delivery")
VERDICTS = ("bound", "unbound", "stale", "unknown")


@frozen
class Liveness:
    """A plane's ``responder`` is ``bound``, ``unbound``, ``stale`` or ``unknown``.

    ``unknown`` means neither up nor down. ``instance`` changes whenever the responder rebinds.
    """

    plane: str
    responder: str
    instance: str | None = None


def read_answer(plane: str, body: bytes) -> Liveness:
    try:
        answer = jsontext.load_object(body)
    except BadMessageError:
        answer = {}
    instance = answer.get("instance", "absent")
    if (
        answer.get("plane") != plane
        or answer.get("responder") not in VERDICTS
        or not (type(instance) is str and instance)
    ):
        return Liveness(plane, "unknown")
    return Liveness(plane, answer["responder"], answer.get("instance"))


def write_answer(plane: str, state: object, instance: str) -> bytes:
    responder = state if isinstance(state, str) and state in VERDICTS else "unknown"
    return jsontext.dump({"plane": plane, "responder": responder, "instance": instance})
