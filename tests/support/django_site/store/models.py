from django.conf import settings
from django.db import models


class Tag(models.Model):
    name = models.SlugField(unique=True)


class Customer(models.Model):
    email = models.EmailField(unique=True)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True)
    profile = models.JSONField(default=dict)


class Purchase(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE, related_name="purchases")
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    made = models.DateTimeField(auto_now_add=True)
    status = models.CharField(max_length=20, default="new", db_index=True)
    tags = models.ManyToManyField(Tag)

    class Meta:
        constraints = (models.CheckConstraint(condition=models.Q(amount__gte=0), name="positive"),)
        indexes = (models.Index(fields=["-made"], name="latest"),)
