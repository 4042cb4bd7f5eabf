from django.contrib import admin
from django.db import transaction
from django.db.models import F
from django.http import HttpResponse
from django.urls import path

from amqpg_outbox.django import outbox
from tests.outbox.django_shop.models import Order


@transaction.atomic
def change(request, number):
    Order.objects.filter(id=number).update(version=F("version") + 1)
    version = Order.objects.get(id=number).version
    outbox.add("order.changed", f"{number} {version}", key=number)
    return HttpResponse()


urlpatterns = [path("admin/", admin.site.urls), path("orders/<int:number>", change)]
