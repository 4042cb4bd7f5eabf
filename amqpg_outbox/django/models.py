from __future__ import annotations

from django.db import models


class _NoRows(models.Manager["DeadEvent"]):
    def get_queryset(self) -> models.QuerySet[DeadEvent]:
        return super().get_queryset().none()


class DeadEvent(models.Model):
    """It has no table. The admin needs a model to hang its page and its permissions on."""

    id: models.BigAutoField[int, int] = models.BigAutoField(primary_key=True)

    objects = _NoRows()

    class Meta:
        managed = False
        default_permissions = ("view", "change", "delete")
        verbose_name_plural = "dead events and held keys"
