import logging
import uuid

from django.forms import modelform_factory
from django.shortcuts import get_object_or_404, redirect, render

import cotal_sync

from .desk import ask_agents
from .models import Ticket

TicketForm = modelform_factory(Ticket, fields=["question"])
log = logging.getLogger(__name__)


def start(request):
    return redirect("form", uuid.uuid4())


def open_ticket(request, form_id):
    form = TicketForm(request.POST or None)
    if not form.is_valid():
        return render(request, "tickets/form.html", {"form": form})
    question = form.cleaned_data["question"]
    # Nobody can guess this id, and a form that is submitted twice gives the same one.
    ticket, _ = Ticket.objects.get_or_create(id=uuid.uuid5(form_id, question), question=question)
    try:
        # The row must be committed first, or the answer could come before it.
        ask_agents(ticket)
    except cotal_sync.CotalError:
        log.exception("the mesh or the store cannot be used")
        form.add_error(None, "The desk is unavailable. Please try again shortly.")
        return render(request, "tickets/form.html", {"form": form}, status=503)
    return redirect("ticket", ticket.id)


def show_ticket(request, ticket_id):
    ticket = get_object_or_404(Ticket, id=ticket_id)
    return render(request, "tickets/ticket.html", {"ticket": ticket})
