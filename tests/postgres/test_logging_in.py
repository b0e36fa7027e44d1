"""TLS, passwords, sockets and several hosts, on a real server."""

import asyncio
import getpass
import os
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import pytest
import uvloop

import asyncexec
from asyncexec.nodes import Append, ForeignScan
from asyncexec.postgres.connect import tls
from asyncexec.postgres.connect.driver import Backend
from asyncexec.postgres.connect.dsn import Dsn
from asyncexec.testing import Cluster, PgBouncer
from asyncexec.testing.workspace import free_port
from tests.support.certificates import PASSPHRASE, make_certificates
from tests.support.servers import PATIENCE_SECONDS, SLEEP, eventually, first_column
from tests.support.timers import NEVER, LongTimers

ODD_PASSWORD = "p@ss: 'wörd\\/"
ENCRYPTED = "(SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid())"


@pytest.fixture(scope="module")
def files():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        make_certificates(Path(directory))
        yield Path(directory)


@pytest.fixture(scope="module")
def secure(files):
    (files / "hba").write_text(
        "hostssl all certified all cert\nlocal all all scram-sha-256\n"
        "host all all all scram-sha-256\nhost replication all all scram-sha-256\n"
    )
    settings = {
        "ssl": "on",
        "ssl_cert_file": files / "server.crt",
        "ssl_key_file": files / "server.key",
        "ssl_ca_file": files / "root.crt",
        "hba_file": files / "hba",
        "unix_socket_directories": files,
    }
    with Cluster(settings=settings) as cluster:
        roles = f"CREATE USER certified; CREATE USER odd PASSWORD $${ODD_PASSWORD}$$"
        uvloop.run(cluster.execute(roles))
        yield cluster


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def anonymous(secure):
    return f"host=127.0.0.1 port={secure.port} dbname=postgres user=postgres"


@pytest.fixture
def base(secure, anonymous):
    """Later pairs replace earlier ones."""
    return f"{anonymous} password={secure.password}"


async def value(dsn, expression="current_user", **options):
    async with asyncexec.connect([dsn], **options) as executor:
        return first_column(await executor.run(ForeignScan("s0", f"SELECT {expression}")))[0]


async def refusal(dsn, **options):
    with pytest.raises(asyncexec.ShardUnavailable) as raised:
        await value(dsn, **options)
    return str(raised.value)


async def assert_cancels(dsn):
    """The connection would be dropped if the cancel did not arrive."""
    async with asyncexec.connect([dsn], pool_size=1) as executor:
        pid = ForeignScan("s0", "SELECT pg_backend_pid()")
        before = first_column(await executor.run(pid))
        with pytest.raises(asyncexec.QueryTimeout):
            await executor.run(ForeignScan("s0", SLEEP), timeout=0.05)
        assert first_column(await executor.run(pid, timeout=10)) == before


@pytest.mark.both_loops
@pytest.mark.one_in(2)
async def test_each_sslmode(base, files, cluster):
    root, stranger = (f"sslrootcert={files}/{name}.crt" for name in ("root", "stranger"))
    for options, encrypted in [
        ("", True),
        ("sslmode=disable", False),
        ("sslmode=allow", False),
        ("sslmode=require sslsni=0", True),
        (f"sslmode=verify-ca {root}", True),
        (f"sslmode=verify-full {root} host=localhost", True),
        (f"sslmode=verify-full {root} host=localhost hostaddr=127.0.0.1", True),
    ]:
        assert await value(f"{base} {options}", ENCRYPTED) is encrypted
        await assert_cancels(f"{base} {options}")
    for options, message in [
        (f"sslmode=verify-full {root}", "mismatch"),
        (f"sslmode=verify-full {root} host=db.test hostaddr=127.0.0.1", "mismatch"),
        (f"sslmode=verify-ca {stranger}", "certificate verify failed"),
        (f"sslmode=require {stranger}", "certificate verify failed"),
        ("sslrootcert=system host=localhost", "certificate verify failed"),
        ("sslmode=verify-full", "needs a root certificate"),
        (f"sslmode=verify-full sslrootcert={files}/none", "could not use sslrootcert"),
        (f"sslmode=verify-ca {root} sslcrldir={files}", "unable to get certificate CRL"),
        (f"sslmode=require port={cluster.port}", "rejected SSL"),
    ]:
        assert message in await refusal(f"{base} {options}")
    version = ENCRYPTED.replace("SELECT ssl", "SELECT version")
    assert await value(f"{base} ssl_max_protocol_version=TLSv1.2", version) == "TLSv1.2"


@pytest.mark.both_loops
async def test_direct_tls_where_the_server_has_it(base):
    dsn = f"{base} sslmode=require sslnegotiation=direct"
    if await value(base, "current_setting('server_version_num')::int") < 170000:
        assert "could not connect" in await refusal(dsn)
    else:
        assert await value(dsn, ENCRYPTED) is True
        await assert_cancels(dsn)


async def test_a_client_certificate(anonymous, files):
    dsn = f"{anonymous} user=certified sslmode=require"
    assert "certificate" in await refusal(dsn)
    dsn += f" sslcert={files}/client.crt sslkey={files}/client.key"
    assert await value(f"{dsn} sslpassword='{PASSPHRASE}'") == "certified"
    assert "could not use sslcert" in await refusal(dsn)
    assert "certificate" in await refusal(f"{dsn} sslcertmode=disable")


async def test_a_context_is_built_once_off_the_loop_and_again_for_a_new_file(
    base, files, home, monkeypatch
):
    threads, build = [], tls._build
    monkeypatch.setattr(
        tls, "_build", lambda *args: threads.append(threading.current_thread()) or build(*args)
    )
    (home / ".postgresql").mkdir()
    shutil.copy(files / "root.crt", home / ".postgresql/root.crt")
    dsn = f"{base} sslmode=verify-ca"
    assert await asyncio.gather(*(value(dsn, ENCRYPTED) for _ in range(4))) == [True] * 4
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
    shutil.copy(files / "stranger.crt", home / ".postgresql/root.crt")
    assert "certificate verify failed" in await refusal(dsn)


async def test_tls_to_pgbouncer(secure, files):
    settings = {
        "client_tls_sslmode": "require",
        "client_tls_cert_file": files / "server.crt",
        "client_tls_key_file": files / "server.key",
        "default_pool_size": 1,
    }
    with PgBouncer(secure, settings=settings) as pooler:
        options = f"?host=localhost&sslmode=verify-full&sslrootcert={files}/root.crt"
        await assert_cancels(pooler.dsn() + options + "&target_session_attrs=read-write")


@pytest.mark.both_loops
async def test_a_unix_socket(base, files, secure):
    uri = f"postgresql://postgres:{secure.password}@/postgres?host={files}&port={secure.port}"
    for dsn in (f"{base} host={files} sslmode=verify-full", uri):
        assert await value(dsn, "inet_client_addr()") is None
        await assert_cancels(dsn)
    assert f"no socket at {files}/.s.PGSQL.1" in await refusal(f"{base} host={files} port=1")


async def test_a_link_takes_every_form(base, anonymous, files, secure, link, home):
    (home / ".pgpass").write_text(f"127.0.0.1:{secure.port}:*:*:{secure.password}")
    (home / ".pgpass").chmod(0o600)
    for dsn in (
        anonymous,
        f"{base} host={files} sslmode=verify-full",
        f"{base} host=localhost sslmode=verify-full sslrootcert={files}/root.crt",
        f"{base} host=127.0.0.1,127.0.0.1 port={free_port()},{secure.port}",
        secure.dsn().replace("postgresql", "postgresql+asyncpg") + "?ssl=require",
    ):
        wire = await link(dsn)
        assert await value(wire.dsn) == "postgres" and wire.connections_made == 1


async def test_the_password_file(anonymous, secure, files, home, caplog):
    escaped = ODD_PASSWORD.replace("\\", "\\\\").replace(":", "\\:")
    path = home / ".pgpass"
    path.write_text(
        f"#*:*:*:*:no\r\n*:1:*:*:no\r\n*:*:other:*:no\r\n*:{secure.port}:*:odd:{escaped}\r\n"
        f"localhost:*:postgres:postgres:{secure.password}\r\n"
    )
    path.chmod(0o644)
    assert "authentication failed" in await refusal(f"{anonymous} user=odd")
    assert "chmod 600" in caplog.text
    path.chmod(0o600)
    assert await value(f"{anonymous} user=odd") == "odd"
    assert await value(f"{anonymous} host={files}") == "postgres"
    assert "authentication failed" in await refusal(anonymous)
    assert await value(f"{anonymous} user=odd passfile={path.rename(home / 'moved')}") == "odd"


@pytest.mark.parametrize(
    ("given", "lines"),
    [
        ("host=DB1.Example hostaddr=127.0.0.1", "db1.example:*:*:*:no\nDB1.Example:*:*:*:{}"),
        ("host=DB1.Example hostaddr=127.0.0.1", "127.0.0.1:*:*:*:no\ndb1.example:*:*:*:{}"),
        ("host='' hostaddr=127.0.0.1", "localhost:*:*:*:no\n127.0.0.1:*:*:*:{}"),
        ("host=0:0::1 hostaddr=127.0.0.1", "0\\:0::1:*:*:*:{}"),
        ("host=/tmp hostaddr=127.0.0.1", "localhost:*:*:*:{}\n*:*:*:*:no"),
        ("host=A,B hostaddr=127.0.0.1,127.0.0.1 port={closed},{port}", "A:*:*:*:no\nB:*:*:*:{}"),
        ("host={sockets}/", "localhost:*:*:*:no\n{sockets}/:*:*:*:{}"),
        ("port=0{port}", "*:{port}:*:*:no\n*:0{port}:*:*:{}"),
        ("", "\\*:*:*:*:no\n*:*:*:*\n*:*:POSTGRES:*:no\n\\127.0.0.1:*:*:*:{}:comment"),
    ],
)
async def test_which_line_of_the_password_file(anonymous, secure, files, home, given, lines):
    names = {"port": secure.port, "closed": free_port(), "sockets": files}
    (home / ".pgpass").write_text(lines.format(secure.password, **names))
    (home / ".pgpass").chmod(0o600)
    assert await value(f"{anonymous} {given.format(**names)}") == "postgres"


async def test_the_environment_alone(secure, monkeypatch):
    variables = {"HOST": "127.0.0.1", "PORT": str(secure.port), "DATABASE": "postgres"}
    variables |= {"USER": "odd", "PASSWORD": ODD_PASSWORD, "OPTIONS": "-c work_mem=9MB"}
    for name, text in {**variables, "SSLMODE": "disable"}.items():
        monkeypatch.setenv(f"PG{name}", text)
    shown = f"concat_ws(' ', current_user, current_setting('work_mem'), {ENCRYPTED})"
    assert await value("postgresql://", shown) == "odd 9MB f"
    monkeypatch.delenv("PGUSER")
    assert Dsn.parse("postgresql://").user == getpass.getuser()


async def test_the_application_name(base, monkeypatch):
    name = "current_setting('application_name')"
    assert await value(base, name) == "asyncexec"
    assert await value(base, name, settings={"application_name": "set"}) == "set"
    assert await value(f"{base} options='-c application_name=option'", name) == "option"
    monkeypatch.setenv("PGAPPNAME", "variable")
    assert await value(base, name) == "variable"
    assert await value(f"{base} application_name='my own'", name) == "my own"


async def test_a_password_callback_is_called_for_each_connection(anonymous, secure):
    await secure.execute("CREATE USER rotating")
    tokens = []

    async def rotate():
        tokens.append(f"token{len(tokens)}")
        await secure.execute(f"ALTER USER rotating PASSWORD '{tokens[-1]}'")
        return tokens[-1]

    shard = {"dsn": f"{anonymous} user=rotating password=old", "password": rotate}
    async with asyncexec.connect({"a": shard, "b": shard}, password="unused") as executor:
        scans = [ForeignScan(name, "SELECT pg_backend_pid()") for name in "ab"]
        for count in (1, 2):
            for _ in range(2):
                [pid] = set(first_column(await executor.run(Append(scans))))
            assert len(tokens) == count
            await secure.execute(f"SELECT pg_terminate_backend({pid}, 5000)")


async def test_a_password_for_all_reaches_discovered_databases(anonymous, secure):
    await secure.create_database("found one")
    threads = []

    def password():
        threads.append(threading.current_thread())
        return secure.password

    search = {"dsn": anonymous, "databases": "found*"}
    async with asyncexec.connect(discover=search, password=password) as executor:
        result = await executor.run(ForeignScan("found one", "SELECT current_database()"))
    assert first_column(result) == ["found one"]
    assert len(threads) == 2 and threading.current_thread() not in threads


async def test_a_password_callback_that_fails(anonymous, monkeypatch):
    def sealed():
        raise TimeoutError("the vault is sealed")

    for callback, message in [
        (sealed, "the password callback raised TimeoutError: the vault is sealed"),
        (iter([]).__next__, "StopIteration"),
        (lambda: b"hunter2", "the password callback gave bytes, not text"),
        (lambda: "hunter2", "authentication failed"),
    ]:
        text = await refusal(anonymous, password=callback)
        assert message in text and "hunter2" not in text
    asked, timers = asyncio.Event(), LongTimers(monkeypatch)

    async def silent():
        asked.set()
        await asyncio.Event().wait()

    refused = asyncio.create_task(refusal(anonymous, password=silent, connect_timeout=NEVER))
    await asked.wait()
    assert "no password within connect_timeout" in await timers.expire_throughout(refused)


async def test_each_host_has_its_own_timeout(base, secure, link, monkeypatch):
    silent, timers = await link(base), LongTimers(monkeypatch)
    silent.stall()
    port, closed = Dsn.parse(silent.dsn).hosts[0].port, free_port()
    dsn = f"{base} host=127.0.0.1,127.0.0.1,127.0.0.1 port={port},{closed}"
    answer = asyncio.create_task(value(f"{dsn},{secure.port}", connect_timeout=NEVER))
    await eventually(lambda: silent.connections_made)
    await timers.expire()
    assert await answer == "postgres"
    text = await refusal(f"{dsn},{closed}", connect_timeout=0.05)
    assert f"127.0.0.1:{port}: no answer within" in text and f"127.0.0.1:{closed}: " in text
    own = refusal(f"{base} port={port} connect_timeout=1", connect_timeout=NEVER)
    assert "(1 s)" in await asyncio.wait_for(own, PATIENCE_SECONDS)


async def test_target_session_attrs(base, secure):
    with secure.replica() as replica:
        primary, standby = secure.port, replica.port
        for wanted, ports, chosen in [
            ("any", [standby, primary], standby),
            ("primary", [standby, primary], primary),
            ("read-write", [standby, primary], primary),
            ("standby", [primary, standby], standby),
            ("read-only", [primary, standby], standby),
            ("prefer-standby", [primary, standby], standby),
            ("prefer-standby", [free_port(), primary], primary),
        ]:
            dsn = f"{base} host=127.0.0.1,127.0.0.1 port={ports[0]},{ports[1]}"
            assert (
                await value(f"{dsn} target_session_attrs={wanted}", "inet_server_port()") == chosen
            )
    assert "target_session_attrs=standby" in await refusal(f"{base} target_session_attrs=standby")


@pytest.mark.both_loops
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [1, 30, 10, 3, 0]),
        ("keepalives=0 sslmode=disable", [0, 30, 10, 3, 0]),
        (
            "keepalives_idle=4 keepalives_interval=5 keepalives_count=6 tcp_user_timeout=7000",
            [1, 4, 5, 6, 7000],
        ),
    ],
)
async def test_keepalives(base, options, expected):
    backend = await Backend.open(Dsn.parse(f"{base} {options}"), timeout=5)
    read = backend._connection.transport.get_extra_info("socket").getsockopt
    names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
    found = [read(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
    found += [read(socket.IPPROTO_TCP, name) for name in names]
    backend.close()
    await backend.wire.closed
    assert found == expected
