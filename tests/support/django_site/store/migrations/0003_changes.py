from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("store", "0002_first_rows"),)
    operations = (
        migrations.AlterField("Customer", "email", models.EmailField(unique=True)),
        migrations.AddField("Customer", "profile", models.JSONField(default=dict)),
        migrations.RenameField("Purchase", "total", "amount"),
        migrations.AlterField(
            "Purchase", "amount", models.DecimalField(max_digits=12, decimal_places=2)
        ),
        migrations.AddField(
            "Purchase", "status", models.CharField(max_length=20, default="new", db_index=True)
        ),
        migrations.AddConstraint(
            "Purchase", models.CheckConstraint(condition=models.Q(amount__gte=0), name="positive")
        ),
    )
