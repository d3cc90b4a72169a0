"""A home folder and project folders, laid out as Cotal's command line lays them out."""

import json
import os
import shutil


class Home:
    """A stand-in for what ``cotal up``, ``cotal use`` and ``cotal auth mint`` write."""

    def __init__(self, base):
        self.base = base
        self.path = base / "user" / ".cotal"
        (self.path / "meshes").mkdir(parents=True)

    def root(self, space):
        return self.base / "user" / f"project-{space.encode().hex()}"

    def record(self, space):
        return self.path / "meshes" / f"space.{space.encode().hex()}.json"

    def up(self, mesh, **changes):
        entry = {"space": mesh.space, "server": mesh.url, "mode": "auth" if mesh.auth else "open"}
        entry |= changes
        root = self.root(entry["space"])
        (root / ".cotal").mkdir(parents=True, exist_ok=True)
        entry = {"root": str(root), "ts": "2026-01-01T00:00:00.000Z"} | entry
        self.record(entry["space"]).write_text(json.dumps(entry, indent=2))
        return root

    def use(self, space):
        (self.path / "current-mesh").write_text(space + "\n")

    def mint(self, mesh, label, **rights):
        minted = mesh.mint(**rights)
        folder = self.root(mesh.space) / ".cotal/auth/creds" / f"space.{mesh.space.encode().hex()}"
        folder.mkdir(parents=True, exist_ok=True)
        minted.path = shutil.move(minted.path, folder / f"{label}.creds")
        return minted


def make_home(tmp_path, monkeypatch):
    """Give the process a fresh home, and a working folder that is in no project."""
    home = Home(tmp_path)
    monkeypatch.setenv("HOME", str(home.path.parent))
    for key in [key for key in os.environ if key.startswith("COTAL_")]:
        if not key.startswith("COTAL_SYNC_"):
            monkeypatch.delenv(key)
    monkeypatch.chdir(home.path.parent)
    return home
