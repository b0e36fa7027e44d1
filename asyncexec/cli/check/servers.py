"""Visits each database and each replica: its speed, version, settings and prepared transactions."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from time import perf_counter

from asyncexec.cli.check.findings import Section, difference, names
from asyncexec.cli.inspection import Inspector
from asyncexec.errors import ShardError
from asyncexec.executor import Executor
from asyncexec.postgres.connect.dsn import Dsn
from asyncexec.postgres.metadata_query import question
from asyncexec.runtime.tasks import Tasks
from asyncexec.topology import common_settings
from asyncexec.topology.shard import Shard
from asyncexec.transactions import setup
from asyncexec.transactions.internal import metadata_query

_PINGS = 3
_OUR_TRANSACTIONS = "asyncexec:"
_SHOWN = ("server_version", "server_encoding", "max_connections", "max_prepared_transactions")
_FACTS = """
SELECT pg_catalog.json_build_array(
    (SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name))
     FROM pg_catalog.unnest($1::text[]) AS name),
    pg_catalog.to_jsonb(d),
    pg_catalog.pg_is_in_recovery(),
    ARRAY(SELECT pg_catalog.json_build_object(
              'name', gid, 'owner', owner,
              'age_seconds', extract(epoch FROM pg_catalog.now() - prepared))
          FROM pg_catalog.pg_prepared_xacts WHERE database = d.datname ORDER BY prepared))
FROM pg_catalog.pg_database d WHERE d.datname = pg_catalog.current_database()
"""


@dataclass
class Visit:
    database: str
    shards: list[str]
    is_replica: bool
    error: str | None = None
    connect_seconds: float = 0.0
    round_trip_seconds: float = 0.0
    in_recovery: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    prepared: list[dict[str, str | float]] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"the replica {self.database}" if self.is_replica else names(self.shards)


async def visit_all(inspector: Inspector, section: Section) -> list[Visit]:
    """Takes the shards that cannot be read at all out of `inspector`."""
    served: defaultdict[tuple[Dsn, bool], list[str]] = defaultdict(list)
    for shard in inspector.shards.values():
        for endpoint in shard.pool.endpoints:
            served[endpoint.dsn, endpoint is not shard.pool.primary].append(shard.name)
    visits = [Visit(dsn.label, shards, replica) for (dsn, replica), shards in served.items()]
    # Pools of its own, since the executor's would hide a dead primary behind its replica.
    tasks = Tasks()
    pools = inspector.options.new_pools(tasks)
    stand_ins = [Shard(str(n), pools.get(dsn), None) for n, (dsn, _) in enumerate(served)]
    try:
        await inspector.on_each(lambda one: _visit(one, visits[int(one.name)], tasks), stand_ins)
    finally:
        pools.refuse_new_connections()
        await tasks.wait()
        await pools.close()
    for number, visit in enumerate(visits):
        if error := inspector.failures.pop(str(number), None):
            visit.error = error.message
            section.problem(f"{visit.title}: {error.message}")
        elif visit.in_recovery and not visit.is_replica:
            section.note(f"{visit.title} is a standby, so it takes no writes")
    if not visits and not section.findings:
        section.problem(
            "no schema or database matches the patterns"
            if inspector.options.discover
            else "there are no shards, and even a query of files needs one"
        )
    alive = {name for visit in visits if visit.error is None for name in visit.shards}
    inspector.shards = {name: shard for name, shard in inspector.shards.items() if name in alive}
    return visits


async def _visit(shard: Shard, visit: Visit, tasks: Tasks) -> None:
    started = perf_counter()
    async with metadata_query(shard.pool, shard.name, (), tasks) as asking:
        visit.connect_seconds = perf_counter() - started
        facts = question(_FACTS, [*_SHOWN, *common_settings.NAMES])
        await asking.ask(facts)
        times = []
        for _ in range(_PINGS):
            started = perf_counter()
            await asking.ask(question("SELECT"))
            times.append(perf_counter() - started)
    visit.round_trip_seconds = min(times)
    visit.settings, database, visit.in_recovery, visit.prepared = json.loads(facts.rows[0][0])
    locale = database.get("datlocale") or database.get("daticulocale")
    visit.settings["the default collation"] = locale or database["datcollate"]


def compare(visits: list[Visit], inspector: Inspector) -> Section:
    answered = [visit for visit in visits if visit.error is None]
    section = Section("Versions and settings", "the same everywhere")
    given = {name.lower() for name, _ in inspector.options.settings}
    for setting in answered[0].settings if answered else ():
        by_shard = {
            name: visit.settings[setting].partition(" (")[0]
            for visit in answered
            for name in ([visit.title] if visit.is_replica else visit.shards)
        }
        if setting.lower() in given or not (found := difference(by_shard)):
            continue
        if setting in common_settings.NAMES:
            found += "; SQL runs with the first shard's, unless `settings` chooses"
        elif setting == "the default collation":
            found += "; if they order text differently, queries must name a COLLATE"
        section.note(f"{setting} is {found}")
        section.when_well = "some differ"
    return section


def writes(visits: list[Visit], *, atomic: bool) -> Section:
    section = Section("Writes", "every database can commit")
    primaries = [visit for visit in visits if not visit.is_replica]
    for visit in primaries:
        if visit.in_recovery:
            section.problem(f"{visit.title} is a standby")
        if atomic and len(primaries) > 1 and visit.settings.get("max_prepared_transactions") == "0":
            section.problem(
                f"max_prepared_transactions is 0 on {visit.title}, so a write to several databases "
                "is refused; raise it and restart the server, or set atomic = false"
            )
    return section


async def set_up(executor: Executor, visits: list[Visit]) -> Section:
    section = Section("Set-up", "nothing is needed")
    try:
        spans = sum(not visit.is_replica for visit in visits) > 1
        state = executor.session.state
        pools = {name: shard.pool for name, shard in state.view(executor.restriction).items()}
        role = state.settings.get("role")
        tasks, options = state.shards.tasks, state.shards.options
        changes = await setup.set_up(pools, tasks, options, role, True) if spans else []
    except ShardError as error:
        section.note(f"could not tell whether `asyncexec setup` is needed: {error.message}")
    else:
        if shards := [*dict.fromkeys(change.shard for change in changes)]:
            section.when_well = "some is missing"
            section.note(
                f"commits across databases lack their tables or grants on {names(shards)}; "
                "`asyncexec setup` adds them"
            )
    return section


def prepared_transactions(visits: list[Visit]) -> Section:
    section = Section("Prepared transactions", "none")
    for visit in visits:
        for found in () if visit.is_replica else visit.prepared:
            cure = (
                "`asyncexec recover` settles it"
                if str(found["name"]).startswith(_OUR_TRANSACTIONS)
                else "another program prepared it"
            )
            section.problem(
                f"'{found['name']}' of {found['owner']} has held its locks on {visit.title} "
                f"for {found['age_seconds']:,.0f} s; {cure}"
            )
    return section
