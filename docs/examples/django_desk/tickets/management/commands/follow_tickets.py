import contextlib

from django.core.management import BaseCommand
from django.db import close_old_connections
from tickets.desk import ask_agents, close_ticket, mesh
from tickets.models import Ticket


@contextlib.contextmanager
def database_connection():
    """Django drops a broken or old connection after each request, and a handler has no request."""
    try:
        yield
    finally:
        close_old_connections()


class Command(BaseCommand):
    help = "Keep the tickets moving, and write each outcome to the ticket table."

    def handle(self, *args, **options):
        mesh.on_turn(close_ticket, around=database_connection)
        mesh.start()
        # A web worker may have died between saving a ticket and sending its question. Or the turn
        # may have ended before this command's first run, and on_turn is not given such a turn.
        for ticket in Ticket.objects.filter(state=Ticket.State.OPEN):
            if (turn := ask_agents(ticket)).done():
                close_ticket(turn)
        mesh.serve_forever()
