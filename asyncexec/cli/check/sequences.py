"""Whether two shards' sequences can give the same value, and whether any is running out."""

from asyncexec.catalog.sequences import survey
from asyncexec.cli.check.findings import Section
from asyncexec.errors import ShardError
from asyncexec.executor import Executor
from asyncexec.session.interleaving import Interleaver


async def find_overlaps(executor: Executor, *, thorough: bool) -> Section | None:
    """None if the shards have no sequence in common."""
    section = Section("Sequences", "no two shards give the same value")
    shards, session = executor.session.state.shards, executor.session
    interleaver = Interleaver(shards, shards.options, session.settings)
    try:
        families = await interleaver.find(None, interleaver.ask)
        await survey.read_state(families, interleaver.ask, thorough=thorough)
    except ShardError as error:
        section.problem(f"could not check the sequences: {error.message}")
        return section
    for family in families:
        if fault := family.fault(keys_too=True):
            section.problem(f'the sequence "{family.name}" {fault}; `asyncexec setup` mends that')
        for warning in family.shortages():
            section.problem(warning)
    return section if families else None
