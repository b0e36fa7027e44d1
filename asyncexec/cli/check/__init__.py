"""`asyncexec check`: whether the shards answer, agree, and keep the configuration's promises."""

import json
from argparse import Namespace
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from asyncexec.cli.check import drift, keys, parents, rows, sequences, servers
from asyncexec.cli.check.findings import Section
from asyncexec.cli.destination import Destination
from asyncexec.cli.drawing import Grid, Heading, console_on
from asyncexec.cli.exits import Exit, counted, harmless
from asyncexec.cli.inspection import Inspector
from asyncexec.cli.sources import find_sources
from asyncexec.errors import ShardError, listed

_HEADINGS = (
    Heading("shards"),
    Heading("database"),
    Heading("version"),
    Heading("connect", is_number=True),
    Heading("round trip", is_number=True),
)


async def run(arguments: Namespace) -> int:
    sources = find_sources(arguments)
    executor = sources.connect()
    writes = arguments.write or sources.options.get("writable") is True
    with Destination(None) as destination:
        console = console_on(destination) if arguments.format == "text" else None
        sections: list[Section] = []

        def add(*done: Section) -> None:
            sections.extend(done)
            if console:
                for section in done:
                    _show_section(console, section)

        try:
            reach = Section("Connections", "every shard answers")
            try:
                await executor.refresh()
            except ShardError as error:
                reach.problem(f"discovery failed: {error.message}")
            inspector = Inspector(executor)
            visits = await servers.visit_all(inspector, reach)
            if console and visits:
                _show_visits(console, visits)
            add(reach)
            if inspector.shards:  # else each would be "ok", having looked at nothing
                add(servers.compare(visits, inspector), servers.prepared_transactions(visits))
                if writes:
                    add(servers.writes(visits, atomic=inspector.options.atomic))
                    add(await servers.set_up(executor.only(*inspector.shards), visits))
                layouts, schemas = await drift.compare(inspector)
                add(schemas)
                if (trial := await drift.try_a_query(executor)).findings:
                    add(trial)
                if not any(visit.error for visit in visits if not visit.is_replica):
                    if found := await sequences.find_overlaps(
                        executor, thorough=not arguments.quick
                    ):
                        add(found)
                if inspector.file_names:
                    add(await drift.open_files(executor.only(*inspector.shards), inspector))
                if inspector.options.placements:
                    reads = not arguments.quick
                    add(*await parents.check_foreign_keys(inspector, layouts, reads_rows=reads))
                if not arguments.quick:
                    add(await rows.compare_replicated(inspector, layouts))
                    add(await rows.find_misplaced(executor, inspector, layouts, visits))
                    add(await keys.find_repeated(sources, inspector, layouts))
        finally:
            await executor.close()
        problems = sum(f.is_problem for section in sections for f in section.findings)
        if console:
            verdict = f"{counted(problems, 'problem')} found." if problems else "No problems found."
            console.print("", Text(verdict, "bold red" if problems else "bold green"), sep="\n")
        else:
            document = {
                "ok": not problems,
                "databases": list(map(asdict, visits)),
                "findings": [
                    {"check": section.title, "problem": f.is_problem, "message": f.message}
                    for section in sections
                    for f in section.findings
                ],
            }
            destination.write(json.dumps(document, indent=2).encode() + b"\n")
    return Exit.FAILURE if problems else Exit.SUCCESS


def _show_visits(console: Console, visits: list[servers.Visit]) -> None:
    def cells(visit: servers.Visit) -> list[str]:
        names = listed(visit.shards, 3) + " (replica)" * visit.is_replica
        if visit.error is not None:
            return [names, visit.database, "no answer", "", ""]
        times = (f"{s * 1000:.1f} ms" for s in (visit.connect_seconds, visit.round_trip_seconds))
        return [names, visit.database, visit.settings["server_version"].split()[0], *times]

    console.print(Grid(_HEADINGS, list(map(cells, visits))), "")


def _show_section(console: Console, section: Section) -> None:
    failed = any(finding.is_problem for finding in section.findings)
    mark = Text("FAIL", "bold red") if failed else Text("ok  ", "green")
    summary = "" if failed else f": {section.when_well}"
    console.print(Text.assemble(mark, " ", (section.title, "bold"), summary))
    for finding in section.findings:
        text = "- " + "note: " * (not finding.is_problem) + harmless(finding.message)
        console.print(Text(f"     {text}", "" if finding.is_problem else "dim"), soft_wrap=True)
