import logging
import struct
from urllib.parse import urlsplit

import asyncpg
import psycopg
import pyarrow as pa
import pytest

import asyncexec
from asyncexec.server import serve as new_server
from tests.support.certificates import make_certificates
from tests.support.raw_client import message, query, raw_client, startup

TLS_REQUEST, GSS_REQUEST = (message(b"", struct.pack("!HH", 1234, n)) for n in (5679, 5680))


async def ask(dsn, sql, **options):
    async with await psycopg.AsyncConnection.connect(dsn, autocommit=True, **options) as client:
        cursor = await client.execute(sql)
        return await cursor.fetchall() if cursor.description else cursor.rowcount


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    make_certificates(folder := tmp_path_factory.mktemp("tls"))
    return {"tls_certificate": folder / "server.crt", "tls_key": folder / "server.key"}


async def test_only_the_password_of_the_dsn_gets_in(executor, serve, oracle, caplog):
    caplog.set_level(logging.INFO, "asyncexec.server")
    server, sql = await serve(executor), "SELECT count(*) FROM orders"
    assert server.dsn.startswith("postgresql://asyncexec:") and "@127.0.0.1:" in server.dsn
    assert await ask(server.dsn, sql) == [(await oracle.connection.fetchval(sql),)]
    for wrong in ({"password": "a guess"}, {"user": "postgres"}):
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(server.dsn, **wrong)
    assert (await serve(executor)).dsn.split(":")[2][:8] != server.dsn.split(":")[2][:8]
    assert "'asyncexec' from 127.0.0.1:" in caplog.text and "refused" in caplog.text
    assert "a guess" not in caplog.text and server.dsn.split(":")[2][:8] not in caplog.text


async def test_a_later_protocol_is_negotiated_down(executor, serve):
    server = await serve(executor)
    async with raw_client(server.dsn, logged_in=False) as client:
        for request in (GSS_REQUEST, TLS_REQUEST):
            client.send(request)
            assert await client.reader.readexactly(1) == b"N"
        earlier = await client.log_in((3, 2), **{"_pq_.compression": "on"})
        assert earlier == [(b"v", struct.pack("!HHi", 3, 0, 1) + b"_pq_.compression\0")]
        assert await client.rows("SELECT 1") == [["1"]]


async def test_what_is_no_log_in_is_refused(executor, serve):
    server, hello = await serve(executor), startup(user="asyncexec")
    for sent, sqlstate in {
        startup((2, 0), user="a"): "0A000",
        startup(database="a"): "28000",
        b"GET / HTTP/1.1\r\n\r\n": "08P01",
        startup(user="a" * 10_000): "08P01",
        hello + query("SELECT 1"): "08P01",
        hello + message(b"p", b"PLAIN\0" + bytes(4)): "08P01",
        hello + message(b"p", b"SCRAM-SHA-256\0\0\0\0\1x"): "28P01",
        hello + b"p\1\0\0\0": "54000",
    }.items():
        async with raw_client(server.dsn, logged_in=False) as client:
            client.send(sent)
            assert await client.farewell() == sqlstate, sent


async def test_another_address_needs_users_and_tls(executor, serve, tls, dsns):
    users = {"postgres": {"password": "open sesame", "shard_password": urlsplit(dsns[0]).password}}
    for options, lacking in (
        ({}, "users and tls_certificate"),
        (tls, "users"),
        ({"users": users}, "tls_certificate"),
    ):
        with pytest.raises(asyncexec.ConfigurationError, match=f"the server needs {lacking}\n"):
            new_server(executor, host="0.0.0.0", **options)
    server = await serve(executor, host="0.0.0.0", users=users, **tls)
    assert server.dsn == f"postgresql://0.0.0.0:{server.port}/asyncexec"
    dsn = (
        f"host=localhost hostaddr=127.0.0.1 port={server.port} user=postgres password='open sesame'"
    )
    verified = {"sslmode": "verify-full", "sslrootcert": tls["tls_key"].with_name("root.crt")}
    for binding in ("require", "disable"):
        assert await ask(dsn, "SELECT 1", channel_binding=binding, **verified) == [(1,)]
    with pytest.raises(psycopg.OperationalError, match="only connections with TLS"):
        await ask(dsn, "SELECT 1", sslmode="disable")
    async with raw_client(f"postgresql://127.0.0.1:{server.port}", logged_in=False) as client:
        client.send(TLS_REQUEST, startup(user="postgres"))
        assert await client.farewell() == "08P01"


async def test_each_user_has_its_own_privileges_and_files(fleet, serve, monkeypatch):
    monkeypatch.setenv("CLERK", "served_clerk")
    made = await fleet(files=dict.fromkeys(("prices", "archived"), pa.table({"cents": [7]})))
    await made.oracle.execute("""
        DROP ROLE IF EXISTS served_clerk, served_guest;
        CREATE ROLE served_clerk LOGIN PASSWORD 'ledger';
        CREATE ROLE served_guest LOGIN PASSWORD 'g'""")
    await made.migrate(
        "CREATE TABLE archived (cents int8); GRANT SELECT, UPDATE ON t, archived TO served_clerk"
    )
    verifier = await made.oracle.fetchval(
        "SELECT rolpassword FROM pg_authid WHERE rolname = 'served_clerk'"
    )
    as_clerk = {"shard_user": "${CLERK}", "shard_password": "ledger"}
    users = {
        "clerk": {"password": verifier, "files": ["prices"]} | as_clerk,
        "auditor": {"password": "a", "writable": False} | as_clerk,
        "served_guest": {"password": "g"},
    }
    server = await serve(made.executor, users=users)
    clerk, auditor, guest = (
        {"user": name, "password": password}
        for name, password in zip(users, ("ledger", "a", "g"), strict=True)
    )
    assert await ask(server.dsn, "SELECT current_user::text, count(*) FROM t", **clerk) == [
        ("served_clerk", 8)
    ]
    assert await ask(server.dsn, "SELECT cents FROM prices", **clerk) == [(7,)]
    assert await ask(server.dsn, "UPDATE t SET a = 0 WHERE k = 1 RETURNING k", **clerk) == [(1,)]
    for user, sql, sqlstate in (
        (guest, "SELECT current_user::text, count(*) FROM t", "42501"),
        (guest, "SET ROLE postgres", "42501"),
        (guest, "SELECT cents FROM prices", "42501"),
        (auditor, "SELECT cents FROM prices", "42501"),
        (auditor, "SELECT count(*) FROM archived", "42501"),
        (auditor, "UPDATE t SET a = 0 WHERE k = 1", "25006"),
    ):
        with pytest.raises(psycopg.Error) as raised:
            await ask(server.dsn, sql, **user)
        assert raised.value.sqlstate == sqlstate, sql
    for user in (clerk, auditor):
        with pytest.raises(psycopg.errors.UndefinedTable) as raised:
            await ask(server.dsn, "TABLE price", **user)
        assert ("prices" in str(raised.value)) == (user is clerk)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_client": 5}, 'no option "max_client".*max_clients'),
        ({"port": 70000}, "port must be a whole number from 0 to 65535"),
        ({"users": {"a": {}}}, 'user "a" has no "password"'),
        ({"users": {"a": {"password": ""}}}, "must be text that is not empty"),
        ({"users": {"a": {"password": "SCRAM-SHA-256$4096:?$b:c"}}}, "verifier .* is damaged"),
        ({"users": {"a": {"password": "b", "files": ["c"]}}}, "not among the files"),
        ({"tls_certificate": "no such file"}, "could not use no such file for TLS"),
        ({"tls_certificate": __file__}, "unencrypted key are needed"),
        ({"max_message_size": "2GB"}, "less than 1GB"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(asyncexec.ConfigurationError, match=complaint):
        new_server(asyncexec.connect(), **options)


async def test_a_port_that_is_taken_is_named(executor, serve):
    port = (await serve(executor)).port
    with pytest.raises(asyncexec.ConfigurationError, match=f"127.0.0.1:{port}: Address already in"):
        await serve(executor, port=port)
