"""The timeout of a statement, for the questions that are asked on its behalf."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncexec.errors import Error, QueryTimeout
from asyncexec.session.context import StatementContext


@asynccontextmanager
async def in_time(context: StatementContext) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(context.timeout):
            yield
    except TimeoutError as error:
        if isinstance(error, Error):
            raise
        message = f"the statement timed out after {context.timeout:g} s, reading the catalogs"
        raise QueryTimeout(message, sqlstate="57014") from None
