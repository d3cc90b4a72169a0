"""A Django project in one file: a view and a DM handler that both use the ORM."""

import os

import django
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import JsonResponse
from django.urls import path
from two_frameworks import ask

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    DEBUG_PROPAGATE_EXCEPTIONS=True,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "notes.sqlite3"}},
)
django.setup()


class Note(models.Model):
    text = models.TextField()

    class Meta:
        app_label = "notes"


def view(request, text):
    note = Note.objects.create(text=text)
    return JsonResponse(ask(Note.objects.get(id=note.id).text))


def keep_note(dm):
    note = Note.objects.create(text=dm.text)
    dm.reply(Note.objects.get(id=note.id).text, data=os.getpid())
    connection.close()


urlpatterns = [path("django/<text>", view)]
application = get_wsgi_application()
