"""Turns: questions that are kept in the store until they have been answered.

No process owns a turn. Each endpoint that has used one has a ``Follower``, and any of an
identity's followers may take a turn's next step. Every step is a transaction:

1. ``client``: ``send()`` commits the question.
2. ``queue``: the question is claimed once a peer is free for it, and ``messages`` writes it.
3. ``replies``: each DM is matched to its turn, by its mark or its tie. The last ends the turn.
4. ``verdicts``: where no last reply comes, the roster shows when to remind and when to give up.

``states`` has the transitions that those share, and ``passes`` runs 2 to 4 for the follower.
``reader`` is how a thread or a future waits for a turn.
"""
