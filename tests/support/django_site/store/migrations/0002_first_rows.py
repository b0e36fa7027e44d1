from django.db import migrations


def add(apps, editor):
    for number in range(3):
        customer = apps.get_model("store", "Customer").objects.create(email=f"old{number}@x.org")
        apps.get_model("store", "Purchase").objects.create(customer=customer, total=number)


def remove(apps, editor):
    apps.get_model("store", "Customer").objects.all().delete()


class Migration(migrations.Migration):
    dependencies = (("store", "0001_initial"),)
    operations = (migrations.RunPython(add, remove),)
