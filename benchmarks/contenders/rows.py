"""A presence row as a user of attrs and cattrs would declare it, for the rival watch."""

import cattrs
from attrs import frozen


@frozen
class Card:
    id: str
    name: str
    kind: str | None = None
    role: str | None = None
    description: str | None = None
    tags: tuple[str, ...] = ()


@frozen
class Runtime:
    id: str
    startedAt: float
    source: str


@frozen
class Presence:
    card: Card
    status: str
    ts: float
    statusSince: float | None = None
    activity: str | None = None
    activitySince: float | None = None
    activeAt: float | None = None
    lifecycleUid: str | None = None
    runtime: Runtime | None = None


_structure = cattrs.Converter(detailed_validation=False).get_structure_hook(Presence)


def to_presence(row):
    return _structure(row, Presence)
