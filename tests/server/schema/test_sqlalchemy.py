"""SQLAlchemy's ORM Session, `create_all` and reflection, beside the same on one server."""

import asyncio
import enum
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.schema import CreateIndex, CreateTable


class Tier(enum.Enum):
    FREE = 1
    PAID = 2


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str] = orm.mapped_column(sa.String(30), unique=True, comment="as it logs in")
    tier: orm.Mapped[Tier] = orm.mapped_column(server_default="FREE")
    payments: orm.Mapped[list["Payment"]] = orm.relationship(cascade="all, delete-orphan")


class Payment(Base):
    __tablename__ = "payments"
    id: orm.Mapped[int] = orm.mapped_column(sa.Identity(), primary_key=True)
    account_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("accounts.id"), index=True)
    amount: orm.Mapped[Decimal] = orm.mapped_column(sa.Numeric(8, 2))


class Setting(Base):
    __tablename__ = "settings"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    value: orm.Mapped[dict] = orm.mapped_column(sa.JSON)


def reflected(engine):
    (metadata := sa.MetaData()).reflect(engine)
    for _, table in sorted(metadata.tables.items()):
        yield sorted(str(CreateTable(table).compile(engine)).replace(", \n", "\n").split("\n"))
        yield from (str(CreateIndex(index)) for index in table.indexes)
        yield [column.comment for column in table.columns]


def work(session):
    accounts = [
        Account(name=f"a{n}", payments=[Payment(amount=n + m) for m in range(n)]) for n in range(6)
    ]
    session.add_all([*accounts, Setting(value={"on": True})])
    session.commit()
    try:
        with session.begin_nested():
            session.add(Account(name="a1"))
    except sa.exc.IntegrityError as error:
        yield error.orig.sqlstate, error.orig.diag.constraint_name
    accounts[2].tier = Tier.PAID
    session.delete(accounts[3])
    session.commit()
    totals = sa.select(Account.name, Account.tier, sa.func.sum(Payment.amount)).join(Payment)
    yield session.execute(totals.group_by(Account.id).order_by(Account.name)).all()
    for load in (orm.joinedload, orm.selectinload):
        session.expunge_all()
        first = sa.select(Account).options(load(Account.payments)).order_by(Account.name).limit(3)
        yield [
            (a.name, sorted(p.amount for p in a.payments)) for a in session.scalars(first).unique()
        ]
    dearest = sa.select(Payment.amount).order_by(Payment.amount.desc()).limit(2)
    yield session.scalars(dearest.with_for_update(skip_locked=True)).all()
    yield session.scalar(sa.select(Setting)).value


def everything(dsn):
    engine = sa.create_engine(dsn.replace("postgresql://", "postgresql+psycopg://"))
    try:
        for _ in range(2):
            Base.metadata.create_all(engine)
        seen = [*reflected(engine), sa.inspect(engine).get_enums()]
        with orm.Session(engine) as session:
            seen += work(session)
        Base.metadata.drop_all(engine)
        return [*seen, sa.inspect(engine).get_table_names()]
    finally:
        engine.dispose()


async def test_an_application_sees_one_server(pair, serve, shop_dsns):
    shop = await pair(placements=[{"keys": {"accounts": "id"}, "method": "modulo"}])
    ours = await asyncio.to_thread(everything, (await serve(shop.executor)).dsn)
    assert ours == await asyncio.to_thread(everything, shop_dsns[0])
    assert ("23505", "accounts_name_key") in ours
