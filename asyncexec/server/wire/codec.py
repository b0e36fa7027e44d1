"""One client's values and types: from Parse and Bind to a session, and from batches back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from weakref import WeakKeyDictionary

from asyncexec.errors import Error
from asyncexec.planner.logical.type_names import type_sql
from asyncexec.postgres.codec import oids
from asyncexec.postgres.metadata_query import Description, Origin
from asyncexec.postgres.protocol.messages import Field
from asyncexec.server.requests import ProtocolViolation
from asyncexec.server.wire import arguments
from asyncexec.server.wire.binary.converter import Converter
from asyncexec.server.wire.declared import Declared, declare
from asyncexec.server.wire.directory import Directory
from asyncexec.server.wire.rows import RowWriter
from asyncexec.server.wire.signature import ResultColumn, Signature
from asyncexec.server.wire.styles import Styles
from asyncexec.server.wire.types import ARRAY_OF, BUILT_IN, TEXT, UNKNOWN, WireType
from asyncexec.session.session import Session
from asyncexec.topology.shard import Shard
from asyncexec.values.printing import Style
from asyncexec.values.types import Kind, PgType

_UNDECLARED = Declared("")
_INFERRED = frozenset({0, UNKNOWN.oid})
_BAD_DATA = "22"
_BUILT_IN_OIDS = {of.name: oid for oid, of in BUILT_IN.items()}
_ANY_STYLE = Style()
_MAX_SIGNATURES_OF_A_PLAN = 16
# They last as long as the plans that they describe.
_SIGNATURES: WeakKeyDictionary[Origin, dict[object, Signature]] = WeakKeyDictionary()


class Codec:
    """A user's type has another OID in each database. The client is given those of `home`."""

    def __init__(self, session: Session, home: Callable[[], Awaitable[Shard]]) -> None:
        self.session = session
        self._find_home = home
        self._directory: Directory | None = None
        self._styles: Styles | None = None

    async def declare(self, sql: str, parameter_oids: Sequence[int]) -> Declared:
        """With the types that Parse gives, of which 0 is for a server to infer."""
        if not (given := [oid for oid in parameter_oids if oid not in _INFERRED]):
            return Declared(sql)
        known = dict(zip(given, await (await self.directory()).known(given), strict=True))
        return declare(sql, tuple(map(known.get, parameter_oids)))

    async def oids_of(self, names: Sequence[str]) -> list[int]:
        """Of types as SQL writes them."""
        return await (await self.directory()).named(names) if names else []

    async def signature(
        self, description: Description, declared: Declared = _UNDECLARED
    ) -> Signature:
        directory = self._directory or await self.directory()
        if (origin := description.origin) is None:
            return await self._signature(directory, description, declared)
        key = directory.home.name, declared.types
        if (kept := _SIGNATURES.get(origin)) is None or len(kept) > _MAX_SIGNATURES_OF_A_PLAN:
            kept = _SIGNATURES[origin] = {}
        if (signature := kept.get(key)) is None:
            signature = kept[key] = await self._signature(directory, description, declared)
        return signature

    async def arguments(
        self,
        signature: Signature,
        values: Sequence[bytes | None],
        in_binary: Sequence[bool],
        only: Sequence[str] | None = None,
    ) -> Sequence[object]:
        """From the values of a Bind."""
        if len(values) != len(signature.parameters):
            raise ProtocolViolation(
                f"bind message supplies {len(values)} parameters, "
                f"but the prepared statement requires {len(signature.parameters)}"
            )
        args: list[object] = []
        converter: Converter | None = None
        for value, binary, of in zip(values, in_binary, signature.parameters, strict=True):
            if value is None:
                arg = None
            elif not binary:
                arg = arguments.from_text(value, of)
            elif (arg := arguments.from_simple_binary(value, of)) is None:
                converter = converter or await self.converter(signature, only)
                arg = await arguments.from_binary(value, of, converter)
            args.append(arg)
        return signature.used(args)

    async def check_texts(
        self,
        signature: Signature,
        values: Sequence[bytes | None],
        in_binary: Sequence[bool],
        only: Sequence[str] | None,
        *,
        thorough: bool,
    ) -> None:
        """Has a server read those that look wrong, or if `thorough` all that do not look right."""
        for value, binary, of in zip(values, in_binary, signature.parameters, strict=True):
            if value is None or binary or (is_plain := arguments.is_plain(value, of)):
                continue
            if thorough or is_plain is False:
                try:
                    converter = await self.converter(signature, only)
                    await converter.read_by_a_server([value.decode()], of)
                except Error as error:  # any other is left for the statement to meet
                    if (error.sqlstate or "").startswith(_BAD_DATA):
                        raise

    async def writer(
        self,
        signature: Signature,
        result_formats: Sequence[bool] = (),
        only: Sequence[str] | None = None,
    ) -> RowWriter:
        """For rows of the shards `only`, under the settings that the session has now."""
        directory, style = self._directory or await self.directory(), _ANY_STYLE
        if signature.has_style:
            styles = self._styles = self._styles or Styles(directory)
            style = styles.current() or await styles.find(signature.shard)
        converter = Converter(directory, signature.shard, only)
        return RowWriter(signature, signature.formats(result_formats), style, converter)

    async def converter(self, signature: Signature, only: Sequence[str] | None) -> Converter:
        return Converter(await self.directory(), signature.shard, only)

    async def directory(self) -> Directory:
        if self._directory is None:
            self._directory = Directory(self.session, await self._find_home())
        return self._directory

    async def _signature(
        self, directory: Directory, description: Description, declared: Declared
    ) -> Signature:
        origin, shards = description.origin, self.session.state.shards.by_name
        shard = shards.get(origin.shard) if origin else None
        if origin is None or shard is None:
            origin, shard = await self._at_home(directory, description), directory.home
        fields = origin.fields
        known = await directory.types(
            shard, [*origin.parameter_oids, *(field.type_oid for field in fields)]
        )
        tables = None
        if shard != directory.home:
            tables = await directory.tables(shard, (field.table_oid for field in fields))
        columns = []
        for (name, held), field in zip(description.columns, fields, strict=True):
            source = field.table_oid, field.number
            if tables is not None:
                table = tables.get(field.table_oid)
                number = table and table.numbers.get(field.number)
                source = (table.oid, number) if table and number else (0, 0)
            of = known[field.type_oid]
            columns.append(
                ResultColumn(name, held, of or TEXT, field.typmod if of else -1, *source)
            )
        inferred = [known[oid] or TEXT for oid in origin.parameter_oids]
        parameters = _merged(declared, inferred)
        as_described = origin.sql, origin.parameter_oids
        return Signature(parameters, tuple(columns), declared.unused, shard, as_described)

    async def _at_home(self, directory: Directory, description: Description) -> Origin:
        """For rows that no shard has described, such as those of EXPLAIN."""
        held = [*description.parameters, *(column.type for column in description.columns)]
        numbers = dict(zip(held, map(_fixed_oid, held), strict=True))
        if others := [pg_type for pg_type, oid in numbers.items() if not oid]:
            numbers.update(
                zip(others, await directory.named([*map(type_sql, others)]), strict=True)
            )
        fields = tuple(Field(name, numbers[pg_type], -1) for name, pg_type in description.columns)
        parameter_oids = tuple(numbers[pg_type] for pg_type in description.parameters)
        return Origin(directory.home.name, "", parameter_oids, fields)


def _merged(declared: Declared, inferred: list[WireType]) -> tuple[WireType, ...]:
    for position, own in enumerate(declared.types):
        if own is not None:
            inferred[position : position + (position not in declared.unused)] = [own]
    return tuple(inferred)


def _fixed_oid(pg_type: PgType) -> int:
    """0 if it has to be looked up."""
    if pg_type.kind is Kind.ARROW:
        return TEXT.oid
    if pg_type.element is None:
        return oids.element_oid(pg_type) or _BUILT_IN_OIDS.get(pg_type.name, 0)
    item = _fixed_oid(pg_type.element)
    return ARRAY_OF[item].oid if item in BUILT_IN else 0
