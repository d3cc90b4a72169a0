"""Progress on the wire. One DM carries several reports, each ended by a progress part::

    text "Hel", progress (first), text "lo", progress, data {"share": 0.5}, progress

A handler's first report is marked as such, so the asker can tell when a retry has started over.

A reader can resume a turn's replies after any ``seq``, so each report needs its own. If those three
are in DM 9, they are numbered ``9 + _PLACE``, ``9 + 2 * _PLACE`` and 9.
"""

from __future__ import annotations

from cotal_sync._wire.extensions import PROGRESS, find_part
from cotal_sync._wire.jsontext import Json

#: More than any stream's sequence, and small enough that JavaScript reads every ``seq`` exactly.
_PLACE = 2**40


def end_of_report(*, is_first: bool) -> Json:
    return {"kind": PROGRESS, "first": True} if is_first else {"kind": PROGRESS}


def is_first_report(envelope: Json) -> bool:
    return (find_part(envelope, PROGRESS) or {}).get("first") is True


def split_reports(envelope: Json) -> list[Json]:
    """An envelope for each report in a DM. A DM that is no progress is given as it is."""
    cuts = _ends_of_reports(envelope)[:-1]  # Parts after the last report stay with that report.
    if not cuts:
        return [envelope]
    spans = zip([0, *cuts], [*cuts, None], strict=True)
    return [envelope | {"parts": envelope["parts"][start:end]} for start, end in spans]


def keep_reports(envelope: Json, count: int) -> Json:
    """A DM without the reports that follow its first ``count``."""
    ends = _ends_of_reports(envelope)
    if count >= len(ends):
        return envelope
    return envelope | {
        "parts": envelope["parts"][: ends[count - 1]] + envelope["parts"][ends[-1] :]
    }


def number_reports(dm_seq: int, envelope: Json) -> list[tuple[int, Json]]:
    """Each report in a DM, with the ``seq`` of its reply."""
    *earlier, last = split_reports(envelope)
    numbered = [(dm_seq + place * _PLACE, each) for place, each in enumerate(earlier, 1)]
    return [*numbered, (dm_seq, last)]


def read_seq(seq: int) -> tuple[int, int]:
    """The sequence of a reply's DM, and the reply's place in that DM, or 0 if it is the last."""
    return seq % _PLACE, seq // _PLACE


def _ends_of_reports(envelope: Json) -> list[int]:
    parts = envelope.get("parts")
    return [
        end
        for end, part in enumerate(parts if type(parts) is list else (), 1)
        if type(part) is dict and part.get("kind") == PROGRESS
    ]
