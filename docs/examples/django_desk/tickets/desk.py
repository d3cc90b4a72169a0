"""A ticket's way to the support agents and back. Both functions are safe to repeat."""

import cotal_sync

from .models import Ticket

# Nothing connects here. Each process does so on its first use.
mesh = cotal_sync.CotalEndpoint.from_env(name="django-desk")


def ask_agents(ticket):
    chat = mesh.conversation(role="support", id=str(ticket.id))
    return chat.send(ticket.question, message_id="question", retries=2)


def close_ticket(turn):
    ticket = Ticket.objects.filter(id=turn.conversation.id, state=Ticket.State.OPEN)
    if turn.state == "done":
        ticket.update(state=Ticket.State.RESOLVED, answer=turn.result().text)
    else:
        ticket.update(state=Ticket.State.ESCALATED, error=str(turn.error))
