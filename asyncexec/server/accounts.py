"""Who may log in, and the executor through which each of them reaches the shards."""

import hmac
import secrets
from collections.abc import Mapping
from dataclasses import replace

from scramp import ScramException, ScramMechanism

from asyncexec.config.server import User, Verifier
from asyncexec.errors import ConfigurationError, suggest
from asyncexec.executor import Executor
from asyncexec.postgres.connect.dsn import Dsn
from asyncexec.session.executor_state import ExecutorState
from asyncexec.session.session import Session
from asyncexec.storage.sources import FileSource

OWNER = "asyncexec"


class Credentials:
    """What proves who a client is. Workers inherit it, so that they all answer alike."""

    def __init__(self, users: Mapping[str, User]) -> None:
        # That of `OWNER`, who exists only if no user is configured.
        self._password = None if users else secrets.token_hex(16)
        secrets_by_name = {name: user.password for name, user in users.items()}
        self._verifiers = {
            name: _verifier(name, secret)
            for name, secret in (secrets_by_name or {OWNER: self._password or ""}).items()
        }
        self._secret = secrets.token_bytes(32)

    def dsn(self, address: str) -> str:
        who = f"{OWNER}:{self._password}@" if self._password else ""
        return f"postgresql://{who}{address}/{OWNER}"

    def verifier(self, name: str) -> Verifier:
        """An unknown name gets one that nothing matches, so that nobody can try names out."""
        if name in self._verifiers:
            return self._verifiers[name]
        salt = hmac.digest(self._secret, name.encode(), "sha256")[:16]
        iterations = int(ScramMechanism().iteration_count)
        return Verifier(salt, secrets.token_bytes(32), secrets.token_bytes(32), iterations)


class Accounts:
    """Users share no pool, catalog or plan, since each has an executor of its own."""

    def __init__(
        self, executor: Executor, users: Mapping[str, User], credentials: Credentials
    ) -> None:
        self.credentials = credentials
        self._served = executor
        self._users = users
        self._executors: dict[str, Executor] = {}
        files = executor.session.options.files
        for name, user in users.items():
            for table in sorted(user.files - files.keys()):
                raise ConfigurationError(
                    f'user "{name}" is granted "{table}", which is not among the files'
                    + suggest(table, files)
                ).under("users", name, "files")

    async def executor_of(self, name: str) -> Executor:
        if not self._users:
            return self._served
        if name not in self._executors:
            self._executors[name] = self._as_user(self._users[name])
        executor = self._executors[name]
        if executor.session.state.undiscovered:
            await executor.refresh()
        return executor

    async def close(self) -> None:
        for executor in self._executors.values():
            await executor.close()

    def _as_user(self, user: User) -> Executor:
        def own(dsn: Dsn) -> Dsn:
            # A certificate would log in as the executor's own user.
            kept = tuple(pair for pair in dsn.options if pair[0] not in ("sslcert", "sslkey"))
            return replace(dsn, user=user.shard_user, password=user.shard_password, options=kept)

        served = self._served.session
        options = served.options
        specs = [
            replace(spec, dsn=own(spec.dsn), replicas=tuple(map(own, spec.replicas)))
            for spec in served.state.specs
        ]
        searches = tuple(
            replace(search, dsn=own(search.dsn), replicas=tuple(map(own, search.replicas)))
            for search in options.discover
        )
        evaluator = options.evaluator
        options = replace(
            options,
            discover=searches,
            evaluator=own(evaluator) if isinstance(evaluator, Dsn) else evaluator,
            files={
                # Without its archive, a table would silently lack rows.
                name: source if name in user.files else FileSource(name, is_granted=False)
                for name, source in options.files.items()
            },
            writable=options.writable and user.writable,
        )
        session = Session(ExecutorState(specs, options), served.settings)
        return Executor(session, self._served.restriction)


def _verifier(name: str, secret: str | Verifier) -> Verifier:
    if isinstance(secret, Verifier):
        return secret
    try:
        return Verifier(*ScramMechanism().make_auth_info(secret))
    except ScramException:
        message = f'the password of user "{name}" has a character that SCRAM does not allow'
        raise ConfigurationError(message).under("users", name, "password") from None
