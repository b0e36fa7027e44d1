"""A FastAPI service over sharded orders: a dashboard, and an export that streams.

pip install fastapi uvicorn
python examples/web/service.py                      # on throwaway shards
python examples/web/service.py --config shards.toml # on yours, if they have `orders`
"""

import argparse
import asyncio
import io
import signal
import socket
import sys
from contextlib import ExitStack, asynccontextmanager
from html import escape
from typing import Annotated

import pyarrow.csv
import uvicorn
from fastapi import FastAPI, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response

import asyncexec
from asyncexec.testing import Cluster

PANELS = {
    "Revenue by status": """
        SELECT status, count(*) AS orders, sum(total) AS revenue
        FROM orders GROUP BY 1 ORDER BY 1""",
    "Best customers": """
        SELECT customer_id, sum(total) AS spent
        FROM orders GROUP BY 1 ORDER BY 2 DESC NULLS LAST, 1 LIMIT 5""",
    "Orders by shard": """
        SELECT _shard AS shard, count(*) AS orders
        FROM orders GROUP BY 1 ORDER BY 1""",
}
EXPORT = "SELECT id, customer_id, status, total FROM orders WHERE id > $1"
SAMPLE_ORDERS = """
    CREATE TABLE orders AS
    SELECT id, id % 1000 AS customer_id, (ARRAY['open', 'paid', 'void'])[1 + id % 3] AS status,
           (id % 9973 / 100.0)::numeric(12, 2) AS total
    FROM generate_series({first}::bigint, 100000, 2) AS id"""


class CsvExport(Response):
    """Reads only as fast as the client does, and stops the shards as soon as it leaves.

    StreamingResponse would not do: it may notice a lost client only when it next has a chunk to
    send, and it leaves its generator for the garbage collector to close.
    """

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    async def __call__(self, scope, receive, send):
        sending = asyncio.create_task(self.send_rows(send))
        leaving = asyncio.create_task(self.wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            leaving.cancel()
            await asyncio.wait([sending, leaving])
        if not sending.cancelled():
            # Once rows have gone, an error breaks the connection, so no short file looks whole.
            sending.result()

    async def send_rows(self, send):
        async def send_body(body, more=True):
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with self.stream as batches:
            batch = await anext(batches, None)  # an early failure can still choose the status
            headers = [(b"content-type", b"text/csv; charset=utf-8")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_body(",".join(batches.columns).encode() + b"\n")
            while batch is not None:
                await send_body(await asyncio.to_thread(to_csv, batch))
                batch = await anext(batches, None)
        await send_body(b"", more=False)

    async def wait_for_disconnect(self, receive):
        while (await receive())["type"] != "http.disconnect":
            pass


def to_csv(batch):
    lines = io.BytesIO()
    pyarrow.csv.write_csv(batch, lines, pyarrow.csv.WriteOptions(include_header=False))
    return lines.getvalue()


def panel(title, result):
    def row(tag, values):
        cells = (escape("" if value is None else str(value)) for value in values)
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    rows = row("th", result.columns) + "".join(row("td", values) for values in result.rows())
    missing = f"<p>Without {escape(', '.join(result.failures))}.</p>" if result.failures else ""
    return f"<h2>{escape(title)}</h2>{missing}<table>{rows}</table>"


def create_app(shards):
    @asynccontextmanager
    async def lifespan(app):
        # One executor, and so one set of pools, serves every request.
        async with asyncexec.connect(shards) as executor:
            yield {"executor": executor}

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(asyncexec.Error)
    async def unavailable(request, error):
        # The message shows SQL and hosts, which are for the log and not for visitors.
        print(error, file=sys.stderr)
        return JSONResponse({"detail": "the shards could not answer"}, status_code=503)

    @app.get("/", response_class=HTMLResponse)
    async def dashboard(request: Request):
        # The panels run at once. A shard that is down or slow is left out, and the page says so.
        run = request.state.executor.run
        results = await asyncio.gather(
            *(run(sql, timeout=5, partial=True) for sql in PANELS.values())
        )
        panels = "".join(map(panel, PANELS, results))
        return f'<!doctype html><title>Orders</title>{panels}<p><a href="orders.csv">Export</a>'

    @app.get("/orders.csv")
    async def export(request: Request, after: Annotated[int, Query(ge=0, lt=2**63)] = 0):
        return CsvExport(request.state.executor.stream(EXPORT, after))

    return app


async def sample_shards(cluster):
    return {
        name: await cluster.create_database(name, SAMPLE_ORDERS.format(first=first))
        for first, name in enumerate(["eu", "us"], 1)
    }


def main():
    parser = argparse.ArgumentParser(description="A dashboard and an export over sharded orders.")
    parser.add_argument("--config", help="a TOML file of shards")
    parser.add_argument("--port", type=int, default=8000, help="0 for any that is free")
    arguments = parser.parse_args()
    # uvicorn raises the signal again once it has shut down.
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    with ExitStack() as stack:
        shards = arguments.config or asyncio.run(sample_shards(stack.enter_context(Cluster())))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", arguments.port)))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(shards), log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
