"""How often a message is tried, and who hears when it has failed for good."""

from __future__ import annotations

from msgspec import Struct

from cotal_sync._rules.asking import is_question
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json

#: A question's asker is waiting, so a question gets few attempts and its failure is reported soon.
QUESTION_ATTEMPTS = 3
OTHER_ATTEMPTS = 20
#: The longest chains of replies to replies that handlers are given. An ask ends at its answer, so
#: a chain that goes on with an ask's ``contextId`` counts as a loop much sooner than any other.
_REPLIES_AFTER_ASK = 4
_REPLIES_IN_CHAIN = 100


def has_asker(envelope: Json) -> bool:
    """Whether somebody waits to hear of a failure. An error report never gets one in return."""
    return (
        "channel" not in envelope
        and is_question(envelope)
        and extensions.find_part(envelope, extensions.ERROR) is None
    )


def is_reply_loop(envelope: Json) -> bool:
    """Whether a reply ends so long a chain that two handlers must be answering each other."""
    depth = extensions.reply_depth(envelope)
    if depth <= _REPLIES_AFTER_ASK:
        return False
    return depth > _REPLIES_IN_CHAIN or str(envelope.get("contextId")).startswith("ask.")


class AttemptRecord(Struct, frozen=True):
    """What the processes that share a store have noted about one message."""

    #: Attempts that were begun, less those that were handed back on purpose.
    attempts: int = 0
    hand_backs: int = 0
    #: Whether the latest attempt never ended, as when its process died.
    unfinished: bool = False


def earlier_attempts(failures: int, unexplained: int, record: AttemptRecord, *, task: bool) -> int:
    """How many attempts at a message have failed so far, in any process.

    This process knows of ``failures``, and cannot account for ``unexplained`` further deliveries.
    """
    elsewhere = max(0, unexplained - record.hand_backs)
    if task:
        # A task is pulled only for a free thread, so nearly every delivery is an attempt.
        return max(failures + elsewhere, record.attempts)
    # Siblings hand DMs back to each other all the time, so a DM's deliveries are not attempts, and
    # the store's record is used instead. That record misses a message's very first attempt. So if
    # the first recorded attempt killed its process, assume that the one before it did so too.
    first_was_fatal = record.unfinished and record.attempts == 1 and elsewhere > 1
    return max(failures, record.attempts + first_was_fatal)


def kills_its_process(
    earlier: int, limit: int, record: AttemptRecord, lapses: float | None
) -> bool:
    """Whether a message should be set aside without being run again.

    Workers with separate stores cannot see each other's unfinished attempts. But each crash costs
    a task one ack wait, and ``lapses`` says how many of those fit into its age.
    """
    return earlier >= limit and (record.unfinished or (lapses is not None and lapses >= limit))
