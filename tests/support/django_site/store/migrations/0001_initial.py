from django.conf import settings
from django.db import migrations, models


def key():
    return "id", models.BigAutoField(
        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
    )


class Migration(migrations.Migration):
    initial = True
    dependencies = (migrations.swappable_dependency(settings.AUTH_USER_MODEL),)
    operations = (
        migrations.CreateModel("Tag", [key(), ("name", models.SlugField(unique=True))]),
        migrations.CreateModel(
            "Customer",
            [
                key(),
                ("email", models.EmailField(max_length=100)),
                ("user", models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True)),
            ],
        ),
        migrations.CreateModel(
            "Purchase",
            [
                key(),
                ("customer", models.ForeignKey("Customer", models.CASCADE, "purchases")),
                ("total", models.IntegerField()),
                ("made", models.DateTimeField(auto_now_add=True)),
                ("tags", models.ManyToManyField("Tag")),
            ],
        ),
    )
