"""Finds a mesh, and the creds minted there, in the records that Cotal's command line keeps."""

from __future__ import annotations

import ipaddress
import os
import shlex
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from cotal_sync._wire import links, names
from cotal_sync.errors import CredentialError, MeshNotFoundError

_MAX_RECORD = 1024 * 1024
_PROBE_TIMEOUT = 0.5
_MOST_LISTED = 10
#: The broker configurations that ``cotal up`` writes in a project. They outlast ``cotal down``.
_BROKER_CONFIGS = (".cotal/auth/server.conf", ".cotal/server-open.conf")


class MeshRecord(msgspec.Struct, rename="camel"):
    """One file of ``<home>/meshes``: a mesh that ``cotal up`` started or that was added by hand."""

    space: str
    #: The brokers' URLs, with commas between them.
    server: str
    #: The project folder, whose ``.cotal`` holds the minted creds.
    root: str
    mode: str
    tls_required: bool = False

    def __post_init__(self) -> None:
        names.check_space(self.space)
        names.check_choice(self.mode, "its mode", ("open", "auth", "user"))
        if not self.servers:
            raise ValueError("it has no server")
        if not os.path.isabs(self.root) or "\0" in self.root:
            raise ValueError("its root is not an absolute path")

    @property
    def servers(self) -> list[str]:
        return list(map(links.parse_server, links.split_list(self.server)))

    def __str__(self) -> str:
        return f"{self.space!r} ({', '.join(self.servers)}, from {self.root!r})"

    def is_stopped(self) -> bool:
        """Whether its broker is known to be down. A record outlives a crash or a reboot."""
        return all(map(_refuses_on_loopback, self.servers))

    def creds_for(self, name: str) -> Path:
        """The file that ``cotal auth mint`` wrote for a name."""
        if self.mode == "user":
            raise CredentialError(
                f"the mesh {self} is for signed-in users, so it has no minted creds; "
                "pass bearer= and sentinel_creds="
            )
        # Older versions of Cotal kept the creds of all spaces in one folder.
        older = Path(self.root, ".cotal", "auth", "creds")
        folder = older / f"space.{self.space.encode().hex()}"
        # Cotal refuses a label with a dash, which is common in a display name.
        label = name.replace("-", "_")
        for place in (folder, older):
            for stem in (name, label):
                if os.path.isfile(path := place / f"{stem}.creds"):
                    return path
        if not os.path.isdir(self.root):
            raise CredentialError(
                f"the folder of the mesh {self} is gone, and its creds with it; pass creds="
            )
        # A second dot marks the file of a managed agent, which is not for anybody else to use.
        files = [*folder.glob("*.creds"), *older.glob("*.creds")]
        minted = sorted({repr(path.stem) for path in files if "." not in path.stem})
        raise CredentialError(
            f"the mesh {self} has no creds for the name {name!r} (it has {_listed(minted)}); "
            f"run `cotal auth mint {shlex.quote(label)} --provision --no-expiry` there, "
            "or pass name= or creds="
        )


class MeshFinder:
    """A search for a mesh, from the home and the working folder that the process has now.

    Both are recorded on creation, since a web server may change directory before the search.
    """

    def __init__(self) -> None:
        self._home = Path(os.path.abspath(os.environ.get("COTAL_HOME") or _default_home()))
        try:
            self._folder: Path | None = Path.cwd()
        except FileNotFoundError:
            self._folder = None

    def find(self, space: str | None) -> MeshRecord:
        """The mesh of that space, or else the project's, the selected one or the only one running.

        Cotal's command line differs in one case. In a project whose own mesh is stopped or
        ambiguous, it acts on the selected mesh and prints a notice. A program has no reader for a
        notice, and would stay on the wrong mesh, so this raises instead.
        """
        records, damage = self._read_records()
        try:
            if space is None:
                record = self._choose(records, all_readable=not damage)
            else:
                record = _named(records, space, "the space")
            if record.is_stopped():
                raise LookupError(
                    f"the mesh {record} is not running; run `cotal up` in that folder"
                )
        except LookupError as problem:
            # Each problem ends with its own remedies, to which this adds the one that always works.
            states = [f"{each}{' stopped' if each.is_stopped() else ''}" for each in records]
            found = f"Recorded in {str(self._home / 'meshes')!r}: {_listed(states)}"
            message = ". ".join([f"{problem}, or give a join link or servers=", found, *damage])
            raise MeshNotFoundError(message) from None
        return record

    def _choose(self, records: list[MeshRecord], *, all_readable: bool) -> MeshRecord:
        project = self.project()
        local = [record for record in records if os.path.realpath(record.root) == project]
        # A damaged record may be the project's own.
        may_have_own_mesh = project and (local or not all_readable or _has_run_a_broker(project))
        selected = self._selected()
        if selected and (not may_have_own_mesh or any(each.space == selected for each in local)):
            return _named(records, selected, "the space that `cotal use` selected,")
        if project and not local:
            raise LookupError(
                f"the project {project!r} has no mesh; run `cotal up` there, pass space="
            )
        if len(local) == 1:
            return local[0]
        running = [record for record in local or records if not record.is_stopped()]
        if not running:
            raise LookupError("no mesh was found running; run `cotal up`")
        if len(running) > 1 or not all_readable:
            raise LookupError(
                "it is not clear which mesh is meant; pass space=, or run `cotal use SPACE`"
            )
        return running[0]

    def _read_records(self) -> tuple[list[MeshRecord], list[str]]:
        """The usable records, and what is wrong with each of the others."""
        folder = self._home / "meshes"
        try:
            paths = [path for path in folder.iterdir() if path.suffix == ".json"]
        except FileNotFoundError:
            return [], []
        except OSError as error:
            return [], [f"Cannot list {str(folder)!r}: {error.strerror}"]
        records: dict[str, MeshRecord] = {}
        damage = []
        # Older versions of Cotal used other file names. Where a space has both, the newer wins.
        for path in sorted(paths, key=lambda path: (path.name.startswith("space."), path.name)):
            try:
                record = msgspec.json.decode(_read(path), type=MeshRecord)
                records[record.space] = record
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                damage.append(f"The record {str(path)!r} is damaged: {error}")
        return list(records.values()), damage[:_MOST_LISTED]

    def _selected(self) -> str:
        path = self._home / "current-mesh"
        try:
            return _read(path).strip() if os.path.exists(path) else ""
        except ValueError as error:
            problem = f"{str(path)!r} is damaged: {error}; run `cotal use SPACE`, pass space="
            raise LookupError(problem) from None

    def project(self) -> str | None:
        """The nearest folder upwards with a ``.cotal``, unless that is Cotal's home."""
        homes = {os.path.realpath(self._home), os.path.realpath(_default_home())}
        for folder in (self._folder, *self._folder.parents) if self._folder else ():
            if os.path.realpath(folder / ".cotal") in homes:
                return None
            if os.path.isdir(folder / ".cotal"):
                return os.path.realpath(folder)
        return None


def _named(records: list[MeshRecord], space: str, what: str) -> MeshRecord:
    # A credential names its space by the subject token, in which odd characters are replaced.
    by_token = [record for record in records if names.space_token(record.space) == space]
    matches = [record for record in records if record.space == space] or by_token
    if len(matches) != 1:
        problem = (
            f"{'several meshes have' if matches else 'no mesh has'} {what} {names.quoted(space)}"
        )
        raise LookupError(f"{problem}; run `cotal up`, pass another space=")
    return matches[0]


def _has_run_a_broker(project: str) -> bool:
    return any(os.path.isfile(os.path.join(project, path)) for path in _BROKER_CONFIGS)


def _default_home() -> str:
    """Where Cotal's command line keeps its records. On macOS that is ``~/.cotal`` too."""
    if sys.platform == "win32" and (folder := os.environ.get("LOCALAPPDATA")):
        return os.path.join(folder, "Cotal")
    return os.path.expanduser("~/.cotal")


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_RECORD + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    if len(text) > _MAX_RECORD:
        raise ValueError(f"it is over the limit of {_MAX_RECORD} characters")
    return text


def _refuses_on_loopback(server: str) -> bool:
    """Whether the server is on this machine and refuses connections.

    A remote server is never probed: a slow link must not make us choose a different mesh.
    """
    url = urlsplit(server)
    try:
        if url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            socket.create_connection((url.hostname, url.port or 0), _PROBE_TIMEOUT).close()
    except (OSError, ValueError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return (", ".join(items[:_MOST_LISTED]) or "none") + more
