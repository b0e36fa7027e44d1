"""`python -m tests.support.django_site DSN STEP...` prints what each step sees, and no id."""

import sys
from decimal import Decimal
from io import StringIO

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.models import Count, F, Max, OuterRef, Q, Subquery, Sum, Window
from django.db.models.functions import Rank, TruncYear
from django.utils.timezone import now
from psycopg.conninfo import conninfo_to_dict


def configure(dsn):
    given = conninfo_to_dict(dsn)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": given.pop("dbname")}
    settings.configure(
        DATABASES={"default": database | {"OPTIONS": given}},
        INSTALLED_APPS=[
            "django.contrib.contenttypes",
            "django.contrib.auth",
            f"{__package__}.store",
        ],
        DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        SECRET_KEY="none",
        TIME_ZONE="Europe/Berlin",
    )
    django.setup()


def forwards():
    call_command("migrate", verbosity=0)
    call_command("migrate", check_unapplied=True, verbosity=0)
    print(sorted(connection.introspection.table_names()))
    print(apps.get_model("auth.Permission").objects.count())


def only_the_store():
    call_command("migrate", "store", verbosity=0)


def backwards():
    for app in ("store", "auth", "contenttypes"):
        call_command("migrate", app, "zero", verbosity=0)
    print(connection.introspection.table_names())


def inspect():
    call_command("inspectdb", stdout=(models := StringIO()))
    print(models.getvalue())


def flush():
    call_command("flush", interactive=False, verbosity=0)
    print(apps.get_model("store.Customer").objects.count())


def log_in():
    from django.contrib.auth import authenticate
    from django.contrib.auth.models import Group, Permission, User

    user = User.objects.create_user("ada", password="secret")
    group = Group.objects.create(name="clerks")
    group.permissions.set(Permission.objects.filter(codename__endswith="_tag"))
    user.groups.add(group)
    print(sorted(authenticate(username="ada", password="secret").get_all_permissions()))


def trade():
    customers, purchases, tags, users = (
        apps.get_model(name).objects
        for name in ("store.Customer", "store.Purchase", "store.Tag", "auth.User")
    )
    user, (tag, _) = users.create_user("bo", last_login=now()), tags.get_or_create(name="gift")
    with transaction.atomic():
        for number in range(6):
            customer = customers.create(email=f"c{number}@x.org", user=user, profile={"n": number})
            customer.purchases.create(amount=Decimal("1.5") * number).tags.add(tag)
        try:
            with transaction.atomic():
                customers.create(email="c1@x.org")
        except IntegrityError as error:
            print(error.__cause__.sqlstate, error.__cause__.diag.constraint_name)
    everyone = list(customers.order_by("email"))
    purchases.bulk_create(purchases.model(customer=one, amount=10) for one in everyone)
    customer.profile["seen"] = True
    customer.save()
    print(purchases.filter(customer__profile__n__gte=3).update(amount=F("amount") + 1))
    totals = customers.annotate(n=Count("purchases"), total=Sum("purchases__amount"))
    print(list(totals.order_by("-total", "email").values_list("email", "n", "total")[:4]))
    print([one.email for one in customers.order_by("email").iterator(chunk_size=4)])
    print(purchases.filter(Q(tags__name="gift") | Q(amount__lt=1)).distinct().count())
    print(customers.filter(email="c5@x.org", user__username="bo").get().profile)
    with transaction.atomic():
        print(customers.select_for_update().get(email="c2@x.org").purchases.count())


def report():
    customers, purchases = (apps.get_model("store", n).objects for n in ("Customer", "Purchase"))
    latest = purchases.filter(customer=OuterRef("pk")).order_by("-amount").values("amount")[:1]
    print(list(customers.annotate(most=Subquery(latest)).order_by("email").values_list("most")))
    ranked = purchases.annotate(place=Window(Rank(), order_by="-amount"))
    print(sorted(ranked.values_list("place", "amount")))
    print(
        list(
            purchases.annotate(y=TruncYear("made"))
            .values("y")
            .annotate(m=Max("amount"))
            .values("m")
        )
    )
    related = purchases.select_related("customer__user").prefetch_related("tags")
    print(sorted((p.customer.email, p.amount, [t.name for t in p.tags.all()]) for p in related))
    everyone = list(customers.all())
    for one in everyone:
        one.profile = {"email": one.email}
    print(customers.bulk_update(everyone, ["profile"]))
    print(customers.update_or_create(email="c0@x.org", defaults={"profile": {}})[1])
    again = [customers.model(email=f"c{number}@x.org") for number in range(4, 8)]
    customers.bulk_create(again, ignore_conflicts=True)
    cheapest = purchases.order_by("amount", "customer__email").first()
    cheapest.status = "paid"
    cheapest.save()
    print(customers.count(), sorted(customers.filter(email__startswith="c").delete()[1].items()))


if __name__ == "__main__":
    configure(sys.argv[1])
    for step in sys.argv[2:]:
        globals()[step]()
