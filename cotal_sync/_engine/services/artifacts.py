"""Fetches a contract's documents from the broker, and verifies each against its digest."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from itertools import chain
from typing import Any, TypeVar

from cotal_sync._engine.context import Context
from cotal_sync._nats.frames import status_of
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services import contracts
from cotal_sync._wire.services.contracts import MAX_REFERENCE_DEPTH, invalid
from cotal_sync._wire.services.values import not_executed

T = TypeVar("T")

_READS_IN_FLIGHT = 32


class ContractReader:
    """The documents of one contract, which it reads as they are needed, within the size limits."""

    def __init__(self, ctx: Context, clusters: list[Json]) -> None:
        self._ctx = ctx
        self.clusters = clusters
        self._slots = asyncio.Semaphore(_READS_IN_FLIGHT)
        self._documents: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._total = 0
        self._schemas: Json = {}
        #: The schemas that others refer to, by the text of the ``$ref``.
        self.referenced: Json = {}

    async def declared_commands(self) -> dict[str, Json]:
        """The entry of each command that the service offers, by name."""
        offered = {name for cluster in self.clusters for name in cluster["commands"]}
        listed = await self._all(self._commands(cluster["digest"]) for cluster in self.clusters)
        return {entry["name"]: entry for entry in chain(*listed) if entry["name"] in offered}

    async def schemas(self, declared: Iterable[Json]) -> Json:
        """The verified schemas by digest, among them those of these commands."""
        wanted = {entry[key] for entry in declared for key in ("inputDigest", "outputDigest")}
        await self._all(self._verify_schema(each) for each in wanted if each not in self._schemas)
        return self._schemas

    async def _all(self, reads: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Like ``gather``, but the first failure also ends the other reads."""
        tasks = [self._ctx.scope.task(read) for read in reads]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _document(self, digest: str) -> Any:
        async with self._slots:
            if digest in self._documents:
                return self._documents[digest]
            subject = contracts.artifact_subject(self._ctx.space, digest)
            self._ctx.check_publish(subject)
            reply = await self._ctx.connections.retrying(lambda conn: conn.request(subject))
        if status := status_of(reply.headers):
            raise not_executed(
                "failed-precondition",
                f"the service's contract names {digest}, which the broker does not have "
                f"(status {status}); register the service again",
            )
        if digest not in self._documents:  # Another read of it may have finished meanwhile.
            if self._total + len(reply.body) > contracts.MAX_CONTRACT:
                raise invalid(f"it is over {contracts.MAX_CONTRACT} bytes in all")
            self._documents[digest] = contracts.read_artifact(digest, reply.body)
            self._sizes[digest] = len(reply.body)
            self._total += len(reply.body)
        return self._documents[digest]

    async def _commands(self, digest: str) -> list[Json]:
        manifest = contracts.read_manifest(digest, await self._document(digest))
        return contracts.read_commands(await self._document(manifest.root))

    async def _verify_schema(self, digest: str) -> None:
        """Keep a schema's root, once every document that it refers to has been verified."""
        manifest = contracts.read_manifest(digest, await self._document(digest))
        seen = {manifest.root}
        level = [manifest.root]
        size = 0
        for _ in range(MAX_REFERENCE_DEPTH + 1):
            referred: set[str] = set()
            for member in level:
                document = await self._document(member)
                size += self._sizes[member]
                if size > contracts.MAX_CLOSURE:
                    raise invalid(f"{digest} is over {contracts.MAX_CLOSURE} bytes")
                referred.update(contracts.references(document))
                if member in manifest.members:
                    self.referenced[contracts.REFERENCE_PREFIX + member] = document
            if not referred <= manifest.members:
                raise invalid(f"{digest} refers to a document outside its manifest")
            level = sorted(referred - seen)
            if not level:
                self._schemas[digest] = self._documents[manifest.root]
                return
            seen |= referred
        raise invalid(f"the references in {digest} go over {MAX_REFERENCE_DEPTH} deep")
