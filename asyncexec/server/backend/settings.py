"""A client's settings: SET and SHOW, those that its backend obeys, and ParameterStatus."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from asyncexec.errors import Error, PlanError, suggest
from asyncexec.executor import Executor
from asyncexec.server import replies
from asyncexec.server.backend import startup
from asyncexec.server.backend.defaults import LATER_REPORTED, REPORTED, TIMEOUTS, Defaults
from asyncexec.server.wire import client_encoding
from asyncexec.session import setting
from asyncexec.session.commands import Command, CommandKind
from asyncexec.session.session import Session
from asyncexec.topology.session_settings import ISOLATED, ISOLATED_VALUES, SessionSettings

Only = tuple[str, ...] | None

APPLICATION = "application_name"
_DEFERRABLE = "transaction_deferrable"
_AUTHORIZATION = "session_authorization"
_WITHHELD = frozenset({APPLICATION, setting.SHARDS, ISOLATED, _DEFERRABLE})
_DURATION = re.compile(r"(\d+)([a-z]*)")
_SECONDS = {"": 0.001, "ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400}
_PLAIN_NAME = re.compile(r"[ -~]{,63}")  # which a server takes as it is
_MAX_SETTINGS = 1000
_MAX_CHARS = 1 << 20  # of all their names and values, which travel with each statement


class ClientSettings:
    """The session keeps them, so that a rollback restores them. It sends the shards most."""

    #: In seconds, or None for no limit.
    statement_timeout: float | None = None
    idle_in_transaction_timeout: float | None = None
    idle_timeout: float | None = None
    _encoding = _first_encoding = "UTF8"

    def __init__(self, executor: Executor, defaults: Defaults) -> None:
        self._base = base = executor.session.settings
        self._restriction = executor.restriction
        self._defaults = defaults
        # A shard would time the whole of a cursor. One that has a limit of its own must be told.
        timeouts = {name for name in TIMEOUTS if defaults.values.get(name, "0") == "0"}
        first = replace(base, withheld=_WITHHELD | timeouts, fills_first_shard=True)
        if base.get(APPLICATION) is None:  # else a shard would show its connection's
            first = first.updated(((APPLICATION, ""),))
        for word, value in ISOLATED_VALUES.items():
            if base.isolated == value:
                first = first.updated(((ISOLATED, word),))
        self.session = Session(executor.session.state, first, shared=False)
        self._seen: SessionSettings | None = None
        self._reported: dict[str, str] = {}
        self._is_reported = False
        self._superuser = defaults.values["is_superuser"]

    async def start(self, parameters: Mapping[str, str]) -> None:
        for name, value in startup.first_settings(parameters):
            await self._assign(name, value, local=False)
        self._first_encoding = self._encoding
        self.session.keep_settings()
        await self.catch_up()

    @property
    def only(self) -> Only:
        """The shards that the client has narrowed itself to."""
        return self._narrowed(self.session.settings.get(setting.SHARDS))

    @property
    def is_behind(self) -> bool:
        return self._seen is not self.session.settings

    async def obey(self, command: Command) -> None:
        """For SET, RESET and SET CONSTRAINTS."""
        if command.kind is CommandKind.RESET_ALL:
            self._set_encoding(None)
        is_plain = command.settings and not any(n in setting.MODES for n, _ in command.settings)
        if command.unsupported or not is_plain:
            await self.session.obey(command, only=self.only)
            return
        if self.session.block is not None:
            self.session.block.check_open()
        for name, value in command.settings:
            await self._assign(name, value, local=command.local)

    async def discard(self) -> None:
        for name in (_AUTHORIZATION, "role"):
            self.session.change_setting(name, None, False)
        await self.obey(Command(CommandKind.RESET_ALL))

    def shown(self, name: str) -> str | None:
        """None if it takes a shard to say."""
        session, block = self.session, self.session.block
        given = session.surviving_settings.get(name)
        match name:
            case "client_encoding":
                return self._encoding
            case "is_superuser":
                return self._superuser
            case "default_transaction_read_only" if not session.options.writable:
                return "on"
            case "transaction_read_only" if block:
                return "on" if block.is_read_only else "off"
            case "transaction_isolation" if block and block.options.isolation:
                return block.options.isolation.replace("_", " ")
            case "transaction_read_only" | "transaction_isolation":
                return self.shown(f"default_{name}")
            case "transaction_deferrable":
                return given or session.settings.get(f"default_{name}") or "off"
            case "search_path" if session.state.shards.are_tenants:
                return None  # each has its own
            case setting.SHARDS:
                return given or ""
            case "asyncexec.isolated":
                words = {value: word for word, value in ISOLATED_VALUES.items()}
                return given or words.get(session.options.isolated) or ""
        if name not in self._defaults.values:
            return given if "." in name else None
        return self._defaults.values[name] if given in (None, self._base.get(name)) else given

    async def catch_up(self) -> None:
        """After a statement that has left it `is_behind`."""
        settings = self.session.surviving_settings
        who = settings.get("role"), settings.get(_AUTHORIZATION)
        self._seen, self._is_reported = settings, False
        timeouts = (_seconds(self.shown(name)) for name in TIMEOUTS)
        self.statement_timeout, self.idle_in_transaction_timeout, self.idle_timeout = timeouts
        if who == (self._base.get("role"), self._base.get(_AUTHORIZATION)):
            self._superuser = self._defaults.values["is_superuser"]
        else:
            context = self.session.context()._replace(settings=settings)
            with suppress(Error):  # the statement that changed the role has succeeded
                self._superuser = await self._defaults.is_superuser(context, who)

    def changes(self) -> Iterator[bytes]:
        """A ParameterStatus for each reported setting that the client does not know yet."""
        if self._is_reported:
            return
        self._is_reported, version = True, int(self._defaults.values["server_version_num"])
        later = (name for name, since in LATER_REPORTED.items() if version >= since)
        for name in (*REPORTED, *later):
            if (value := self.shown(name.lower())) is not None and value != self._reported.get(
                name
            ):
                self._reported[name] = value
                yield replies.parameter_status(name, value)

    async def _assign(self, name: str, value: str | None, *, local: bool) -> None:
        session = self.session
        if name == "client_encoding":
            self._set_encoding(value)
            return
        context = session.context()
        if name == setting.SHARDS:
            self._narrowed(value)
            value = await setting.checked(context, name, value)
        elif name != APPLICATION or not _PLAIN_NAME.fullmatch(value or ""):
            value = await self._defaults.checked(context._replace(only=self.only), name, value)
        if setting.can_be_kept(context, name):
            _check_size(session.settings, name, value)
            if name == _AUTHORIZATION:
                session.change_setting("role", None, local)
            session.change_setting(name, value, local)

    def _set_encoding(self, name: str | None) -> None:
        """It takes no part in transactions, since those that it allows have the same bytes."""
        self._encoding = self._first_encoding if name is None else client_encoding(name)
        self._is_reported = False

    def _narrowed(self, value: str | None) -> Only:
        allowed = self._restriction
        names = setting.read_shards(value) if value else ()
        for name in names if allowed is not None else ():
            if allowed is not None and name not in allowed:
                raise PlanError(f'unknown shard "{name}"{suggest(name, allowed)}', sqlstate="22023")
        return names or allowed


def _check_size(settings: SessionSettings, name: str, value: str | None) -> None:
    others = [pair for pair in settings.given if pair[0] != name]
    chars = sum(len(n) + len(v or "") for n, v in (*others, (name, value)))
    if value is not None and (len(others) >= _MAX_SETTINGS or chars > _MAX_CHARS):
        message = f"a client can have at most {_MAX_SETTINGS} settings, of {_MAX_CHARS >> 20} MB"
        raise PlanError(message, sqlstate="54000")


def _seconds(shown: str | None) -> float | None:
    found = _DURATION.fullmatch(shown or "")
    return int(found[1]) * _SECONDS[found[2]] or None if found else None
