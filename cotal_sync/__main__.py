"""``python -m cotal_sync`` is the ``cotal-sync`` command."""

from cotal_sync.cli import main

raise SystemExit(main())
