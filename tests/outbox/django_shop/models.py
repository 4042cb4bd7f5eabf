from django.db import models


class Order(models.Model):
    version = models.IntegerField(default=0)


class Invoice(models.Model):
    text = models.CharField(max_length=100)
