from django.urls import path

from . import views

urlpatterns = [
    path("", views.start),
    path("forms/<uuid:form_id>", views.open_ticket, name="form"),
    path("tickets/<uuid:ticket_id>", views.show_ticket, name="ticket"),
]
