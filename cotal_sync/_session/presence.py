"""Reads the roster."""

from __future__ import annotations

from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session

roster = SessionManager.roster
view = SessionManager.presence_view
read_once = Session.read_presence
