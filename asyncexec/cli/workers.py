"""`serve --workers`: several processes on one port, and one that watches over them."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack, suppress
from threading import Thread
from typing import NamedTuple

from asyncexec.cli.exits import Exit
from asyncexec.cli.serving import announce, prepare_process, serve
from asyncexec.cli.sources import Sources
from asyncexec.config.server import ServerOptions
from asyncexec.runtime.tasks import together
from asyncexec.server import sockets
from asyncexec.server.accounts import Credentials
from asyncexec.server.listener import Share
from asyncexec.server.peers import Peers

_log = logging.getLogger("asyncexec.server")

_PROGRAM = "from asyncexec.cli.main import main; main('workers')"
_RESTART_PAUSE_SECONDS = 1.0


class Assignment(NamedTuple):
    """What a worker is told. It comes on standard input, where no other user can see it."""

    arguments: Namespace
    sources: Sources
    options: ServerOptions
    credentials: Credentials
    peers: Peers
    descriptor: int


class Worker:
    """Its socket stays open here, so clients wait for it while it is started again."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> int | None:
        """Once it takes clients. If it ends first, it has said why, and this is its exit code."""
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _PROGRAM),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[self._assignment.descriptor],
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
        )
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(pickle.dumps(self._assignment))
        return None if await process.stdout.readline() else await process.wait()

    async def keep_alive(self) -> None:
        while self._process is not None:
            code, number = await self._process.wait(), self._assignment.peers.number
            _log.error("worker %d has ended with code %d, and is started again", number, code)
            await asyncio.sleep(_RESTART_PAUSE_SECONDS)
            await self.start()

    async def stop(self, number: signal.Signals) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.send_signal(number)
            await self._process.wait()


async def supervise(arguments: Namespace, sources: Sources, options: ServerOptions) -> int:
    credentials, count = Credentials(options.users), arguments.workers
    with ExitStack() as stack:
        listening = [*map(stack.enter_context, sockets.listen(options, count))]
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncexec-"))
        paths = [os.path.join(folder, str(number)) for number in range(count)]
        workers = [
            Worker(
                Assignment(arguments, sources, options, credentials, Peers(n, paths), one.fileno())
            )
            for n, one in enumerate(listening)
        ]
        try:
            # The first goes alone, so that a mistake in the configuration is reported once.
            for group in (workers[:1], workers[1:]):
                if codes := [code for code in await together(w.start() for w in group) if code]:
                    return codes[0]
            watching = asyncio.ensure_future(together(worker.keep_alive() for worker in workers))
            stack.callback(watching.cancel)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, watching.cancel)
            announce(credentials.dsn(sockets.spelled(*listening[0].getsockname()[:2])))
            await asyncio.wait([watching])
            for one in listening:
                one.close()
            await together(worker.stop(signal.SIGTERM) for worker in workers)
        finally:
            await together(worker.stop(signal.SIGINT) for worker in workers)
    return Exit.SUCCESS


async def run(_: Namespace) -> int:
    """One worker."""
    arguments, sources, options, credentials, peers, descriptor = pickle.load(sys.stdin.buffer)
    prepare_process()
    Thread(target=_end_when_orphaned, daemon=True).start()
    share = Share(socket.socket(fileno=descriptor), credentials, peers)
    return await serve(arguments, sources, options, share, lambda _: announce("ready"))


def _end_when_orphaned() -> None:
    os.read(sys.stdin.fileno(), 1)  # which returns as the supervisor's end is closed
    os.kill(os.getpid(), signal.SIGTERM)
