"""What the web app and the worker share. A ticket is a conversation with one turn."""

import cotal_sync

# Nothing connects here. Each process does so on its first use.
mesh = cotal_sync.CotalEndpoint.from_env(name="desk")


def conversation_of(ticket):
    return mesh.conversation(role="support", id=str(ticket))


def turn_of(ticket):
    """None if there is no such ticket, or it has expired."""
    turns = conversation_of(ticket).turns
    return turns[0] if turns else None
