"""Progress on the wire. One DM carries several reports, each ended by a progress part::

    text "Hel", progress (first), text "lo", progress, data {"share": 0.5}, progress

The first report of each attempt at a question says so, which tells the asker of a restart.
"""

from __future__ import annotations

from cotal_sync._wire.extensions import PROGRESS, find_part
from cotal_sync._wire.jsontext import Json


def end_of_report(*, is_first: bool) -> Json:
    return {"kind": PROGRESS, "first": True} if is_first else {"kind": PROGRESS}


def is_first_report(envelope: Json) -> bool:
    return (find_part(envelope, PROGRESS) or {}).get("first") is True


def split_reports(envelope: Json) -> list[Json]:
    """An envelope for each report in a DM. A DM that is no progress is given as it is."""
    if find_part(envelope, PROGRESS) is None:
        return [envelope]
    reports: list[list[Json]] = [[]]
    for part in envelope["parts"]:
        reports[-1].append(part)
        if type(part) is dict and part.get("kind") == PROGRESS:
            reports.append([])
    trailing = reports.pop()  # Such as the tasks-only marker.
    reports[-1] += trailing
    return [envelope | {"parts": parts} for parts in reports]
