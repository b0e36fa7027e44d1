import psycopg


async def test_the_dsn_works(executor, serve, oracle):
    server = await serve(executor)
    async with await psycopg.AsyncConnection.connect(server.dsn) as client:
        found = await (await client.execute("SELECT count(*) FROM orders")).fetchone()
    assert found == (await oracle.connection.fetchval("SELECT count(*) FROM orders"),)
