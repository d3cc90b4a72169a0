"""A stand-in for one of a mesh's services, whose commands are Python functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from cotal_sync._arguments import check_function
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._wire.names import Space, quoted
from cotal_sync._wire.services.values import check_command, check_endpoint
from cotal_sync.testing._connections import BackgroundClient, Dialer
from cotal_sync.testing._responder import Command, Request, Responder, refusal

CommandHandler = Callable[[Any], Any]


class StandInService:
    """A stand-in for one instance of a service, made by ``LocalMesh.service``."""

    def __init__(
        self, space: Space, dialer: Dialer, name: str, commands: Mapping[str, Command]
    ) -> None:
        self.name = check_endpoint(name)
        self._calls: list[tuple[str, Any]] = []
        recording = {
            key: command._replace(run=partial(self._record_and_run, key, command))
            for key, command in commands.items()
        }
        self._responder = Responder(space, name, recording)
        #: Its connection, which the mesh restarts and stops along with the broker.
        self.client = BackgroundClient(f"local-mesh-{name}", dialer, self._responder.bind)

    @property
    def instance_id(self) -> str:
        """The id by which ``instance=`` addresses it."""
        return self._responder.instance_id

    @property
    def calls(self) -> list[tuple[str, Any]]:
        """The command and the arguments of each call that reached a command, oldest first."""
        return list(self._calls)

    def stop(self) -> None:
        """Stop answering. Calls that are running go unanswered."""
        self.client.stop()

    def restart(self) -> None:
        """Answer again as a restarted instance does: with the same id, and the next epoch."""
        self.client.stop()
        self._responder.epoch += 1
        self.client.start()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self._calls)} calls>"

    def _record_and_run(self, name: str, command: Command, request: Request) -> Any:
        self._calls.append((name, request.args))
        return command.run(request)


def commands_for(
    handlers: Mapping[str, CommandHandler], schemas: Mapping[str, Any] | None
) -> dict[str, Command]:
    schemas = schemas or {}
    if unknown := sorted(schemas.keys() - handlers.keys()):
        raise ValueError(f"schemas has {quoted(unknown[0])}, which is not one of the commands")
    if "describe" in handlers:
        raise ValueError("every service has describe already, so no command can take that name")
    return {
        check_command(name): _command(check_function(handler, name), schemas.get(name))
        for name, handler in handlers.items()
    }


def _command(handler: CommandHandler, schema: Any) -> Command:
    if schema is None:
        return Command(lambda request: handler(request.args), {"type": "object"})
    # Here, so that only a test that gives a schema needs the package.
    with delay_forks():
        from jsonschema import Draft202012Validator

    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)

    def run(request: Request) -> Any:
        if problem := next(validator.iter_errors(request.args), None):
            raise refusal("bad-request", f"{problem.json_path}: {problem.message}")
        return handler(request.args)

    return Command(run, schema)
