"""Fetches a contract's documents from the broker, and verifies each against its digest."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from cotal_sync._engine.context import Context
from cotal_sync._nats.connection import status_of
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services import contracts, subjects
from cotal_sync._wire.services.values import ServiceCommand, not_executed

T = TypeVar("T")

_READS_IN_FLIGHT = 32
_CACHE_BYTES = 4 * 1024 * 1024


class ArtifactStore:
    """The broker's store of contract documents, behind a bounded cache of the verified ones."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._slots = asyncio.Semaphore(_READS_IN_FLIGHT)
        self._cache: dict[str, bytes] = {}
        self._cached_bytes = 0

    async def get(self, digest: str) -> bytes:
        async with self._slots:
            if digest in self._cache:
                return self._cache[digest]
            subject = subjects.artifact_subject(self._ctx.space, digest)
            self._ctx.check_publish(subject)
            reply = await self._ctx.connections.retrying(lambda conn: conn.request(subject))
        if status := status_of(reply.headers):
            raise not_executed(
                "failed-precondition",
                f"the service's contract names {digest}, which the broker does not have "
                f"(status {status}); register the service again",
            )
        contracts.check_artifact(digest, reply.body)
        if self._cached_bytes > _CACHE_BYTES:
            self._cache, self._cached_bytes = {}, 0
        self._cache[digest] = reply.body
        self._cached_bytes += len(reply.body)
        return reply.body


class ContractReader:
    """One read of a contract, within the size limits. The caller may change what it returns."""

    def __init__(self, ctx: Context, store: ArtifactStore) -> None:
        self._ctx = ctx
        self._store = store
        self._documents: dict[str, tuple[Any, int]] = {}
        self._total = 0
        #: The schemas that others refer to, by the text of the ``$ref``.
        self.referenced: Json = {}

    async def declared_commands(self, descriptor: contracts.Descriptor) -> dict[str, Json]:
        clusters = await self._all(self._cluster(digest) for digest in descriptor.clusters)
        declared = (entry for cluster in clusters for entry in contracts.read_commands(cluster))
        return {entry["name"]: entry for entry in declared if entry["name"] in descriptor.commands}

    async def commands(self, declared: Iterable[Json]) -> dict[str, ServiceCommand]:
        entries = list(declared)
        digests = list({entry[key] for entry in entries for key in ("inputDigest", "outputDigest")})
        schemas = dict(zip(digests, await self._all(map(self._schema, digests)), strict=True))
        return {
            entry["name"]: contracts.make_command(
                entry, schemas[entry["inputDigest"]], schemas[entry["outputDigest"]]
            )
            for entry in entries
        }

    async def _all(self, reads: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Like ``gather``, but the first failure also ends the other reads."""
        tasks = [self._ctx.scope.task(read) for read in reads]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _document(self, digest: str) -> tuple[Any, int]:
        """A parsed document, and its size in bytes."""
        if digest not in self._documents:
            stored = await self._store.get(digest)
            if digest not in self._documents:
                self._total += len(stored)
                if self._total > contracts.MAX_CONTRACT:
                    raise contracts.invalid(f"it is over {contracts.MAX_CONTRACT} bytes in all")
                self._documents[digest] = contracts.parse_artifact(digest, stored), len(stored)
        return self._documents[digest]

    async def _manifest(self, digest: str) -> contracts.Manifest:
        manifest, _ = await self._document(digest)
        return contracts.read_manifest(digest, manifest)

    async def _cluster(self, digest: str) -> Any:
        manifest = await self._manifest(digest)
        cluster, _ = await self._document(manifest.root)
        return cluster

    async def _schema(self, digest: str) -> Any:
        """A schema's root document, once every document that it refers to has been verified."""
        manifest = await self._manifest(digest)
        root, members = manifest.root, manifest.members
        seen = {root}
        level = [root]
        size = 0
        for _ in range(contracts.MAX_REFERENCE_DEPTH + 1):
            referred: set[str] = set()
            for member in level:
                document, length = await self._document(member)
                size += length
                if size > contracts.MAX_CLOSURE:
                    raise contracts.invalid(f"{digest} is over {contracts.MAX_CLOSURE} bytes")
                referred.update(contracts.references(document))
                if member in members:
                    self.referenced[contracts.REFERENCE_PREFIX + member] = document
            if not referred <= members:
                raise contracts.invalid(f"{digest} refers to a document outside its manifest")
            level = sorted(referred - seen)
            if not level:
                return self._documents[root][0]
            seen |= referred
        raise contracts.invalid(
            f"the references in {digest} go over {contracts.MAX_REFERENCE_DEPTH} deep"
        )
