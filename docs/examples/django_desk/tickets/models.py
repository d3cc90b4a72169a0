from django.db import models


class Ticket(models.Model):
    class State(models.TextChoices):
        OPEN = "open"
        RESOLVED = "resolved"
        ESCALATED = "escalated"

    id = models.UUIDField(primary_key=True)
    question = models.TextField(max_length=10_000)
    state = models.CharField(max_length=10, choices=State.choices, default=State.OPEN)
    answer = models.TextField(blank=True)
    #: For the staff: why the agents gave no answer.
    error = models.TextField(blank=True)
