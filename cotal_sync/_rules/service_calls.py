"""How far a call to a service has got, and so what its failure says about the command."""

from __future__ import annotations

from collections.abc import Callable

from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services.values import MANAGER, not_executed
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    PermissionDeniedError,
    ServiceError,
    ServiceTimeoutError,
)


class CallState:
    """The progress of one call, which the loop records and the caller's thread reads at its end.

    ``begin`` rules out cancelling, and returns False if the call is no longer wanted.
    """

    def __init__(self, endpoint: str, command: str, deadline: float) -> None:
        self.endpoint = endpoint
        self.command = command
        #: The call as a timeout names it. Users do not know the manager's commands by name.
        self.what = "the call" if endpoint == MANAGER else command
        self.deadline = deadline
        self.begin: Callable[[], bool] = lambda: True
        #: Whether the command has been written, with no proof since that it did not run.
        self.may_have_run = False
        #: The refusal after which the call is being sent again. It says more than a timeout would.
        self.refusal: ServiceError | None = None
        self.goal_id: str | None = None
        self.acceptance: Json | None = None
        #: Whether the manager has reported the final outcome, so that a longer wait cannot help.
        self.goal_ended = False
        #: What the call is waiting for, as the error for a timeout puts it.
        self.waiting_for = f"an answer from {endpoint}; check that it is running"

    def withdraw(self) -> bool:
        """Stop the command from being written. Returns False if it is too late for that."""
        self.begin = lambda: False
        return not self.may_have_run

    def explain(self, cause: BaseException) -> BaseException:
        """The error for the caller, given what ended the call."""
        if not isinstance(cause, CotalError):
            return cause
        error = cause if isinstance(cause, ServiceError) else self._convert(cause)
        if isinstance(error, ServiceError):
            error.service = self.endpoint
            error.command = self.command
            if self.goal_id and error.outcome != "not-executed":
                self._add_goal(error)
        return error

    def _convert(self, cause: CotalError) -> CotalError:
        timed_out = isinstance(cause, CotalTimeoutError)
        problem = f"{cause}, waiting for {self.waiting_for}" if timed_out else str(cause)
        if not self.withdraw():
            if not self.goal_id:
                problem += f"; {self.command} may have run, so it was not sent again"
            if timed_out:
                return ServiceTimeoutError(problem, outcome="unknown")
            return ServiceError(problem, code="unavailable", outcome="unknown")
        if self.refusal:
            return self.refusal
        if timed_out:
            return ServiceTimeoutError(problem, outcome="not-executed")
        if isinstance(cause, PermissionDeniedError):
            return not_executed("permission-denied", problem)
        return cause

    def _add_goal(self, error: ServiceError) -> None:
        error.goal_id = self.goal_id
        error.acceptance = self.acceptance
        if not self.goal_ended:
            error.args = (f"{error}; {self.resume_advice()}",)

    def resume_advice(self) -> str:
        return (
            "the agent may still start, and another spawn would make a second one, so go on "
            f"waiting with resume_spawn({self.goal_id!r})"
        )
