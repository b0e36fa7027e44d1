from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("store", "0003_changes"),)
    operations = (AddIndexConcurrently("Purchase", models.Index(fields=["-made"], name="latest")),)
