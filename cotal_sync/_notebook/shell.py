"""What IPython can tell us. It is no dependency, so it is never imported."""

from __future__ import annotations

import sys
from typing import Any

from msgspec import Struct


class CellRun(Struct, frozen=True):
    """One execution of a cell."""

    number: int
    #: The cell's id where the front end gives one, and otherwise its text.
    key: str


def ipython_shell() -> Any:
    """The running IPython shell, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def current_cell() -> CellRun | None:
    shell = ipython_shell()
    if shell is None:
        return None
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    cell_id = request.get("metadata", {}).get("cellId")
    return CellRun(shell.execution_count, cell_id or shell.user_ns["In"][-1])
