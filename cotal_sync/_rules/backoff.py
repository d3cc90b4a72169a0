"""How long to wait before trying again. ``chance`` is a random number from 0 to 1."""

from __future__ import annotations

from collections.abc import Sequence


def redial_delay(outage: float, chance: float) -> float:
    """Seconds before the next dial.

    It is a share of the outage so far, so that a brief outage ends promptly and a long outage costs
    few dials.
    """
    return min(5.0, max(0.1, outage / 5 * (1 + chance) / 2))


def retry_delay(failures: int) -> float:
    """Seconds before a handler gets a message again."""
    return min(30.0, 0.25 * 2.0 ** min(failures - 1, 16))


def fair_retry_delay(work: Sequence[float], threads: int) -> float:
    """The least delay for one more retry, given the seconds that each waiting retry will take.

    The broker offers a retry before anything new. So while new messages wait, retries get half of
    the threads at most, and run at no more than a hundred a second.
    """
    return min(3600.0, max(2 * sum(work) / threads, len(work) / 100))


def daemon_delay(failures: int) -> float:
    """Seconds before a durable join or leave is sent again."""
    return min(30.0, 2.0 ** min(failures - 1, 16))


def renewal_time(
    issued: float, expires: float, now: float, *, bearer: bool, chance: float
) -> float:
    """When a credential is due. Bearers spread out, to spare the service that issues them."""
    share = 0.5 + 0.3 * chance if bearer else 0.75
    # With our clock ahead of the issuer's, every credential would be due as it arrives.
    return max(issued + (expires - issued) * share, (now + expires) / 2)


def renewal_retry_delay(remaining: float, chance: float) -> float:
    """Seconds before a failed renewal is tried again.

    Several more tries must fit into the credential's remaining life, and after its expiry they
    become rarer.
    """
    longest = 60.0 if remaining > 0 else 5.0
    return min(longest, max(0.25, abs(remaining) / 4)) * (1 + chance) / 2
