"""Parses the command line and runs a command."""

import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from importlib import import_module
from typing import NoReturn

from asyncexec.cli.arguments import make_parser
from asyncexec.cli.exits import Exit, report, say
from asyncexec.errors import Error

Command = Callable[[Namespace], Awaitable[int]]

_SIGNALS = {
    signal.SIGHUP: Exit.HUNG_UP,
    signal.SIGINT: Exit.INTERRUPTED,
    signal.SIGTERM: Exit.TERMINATED,
}


def main(part: str | None = None) -> NoReturn:
    """The program. It owns the process, so it may change what a library must not.

    A `part` is run in place of a command, for a process that the program has started itself.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and a socket must not take its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # The command has cleaned up. After a signal, a thread may still be blocked on its output.
    os._exit(_outcome(part))


def _outcome(part: str | None) -> int:
    try:
        try:
            arguments = Namespace(command=part) if part else parse(sys.argv[1:])
            return _run_until_signalled(_load_quickly(arguments.command), arguments)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        return Exit.PIPE_CLOSED
    except Exception as error:
        if os.environ.get("ASYNCEXEC_DEBUG"):
            raise
        say(f"error: {type(error).__name__}: {error}")
        if not isinstance(error, OSError):
            say("hint: This is a fault in asyncexec. ASYNCEXEC_DEBUG=1 shows its traceback.")
        return Exit.FAILURE


def parse(words: Sequence[str]) -> Namespace:
    parser = make_parser()
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.exit(Exit.USAGE, parser.format_help())
    return arguments


def load(name: str) -> Command:
    command: Command = import_module(f"asyncexec.cli.{name}").run
    return command


async def execute(command: Command, arguments: Namespace) -> int:
    try:
        return await command(arguments)
    except Error as error:
        return report(error)


class _Unwanted:
    """Arrow would import pandas only to ask whether a list is a Series, and nothing here traces."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("pandas", "opentelemetry"):
            raise ModuleNotFoundError(f"the command line does without {name}", name=name)


def _load_quickly(name: str) -> Command:
    """Starting is most of a short query's time, and these save half of it."""
    sys.meta_path.insert(0, _Unwanted())
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # which NumPy would start, and set spinning
    gc.disable()
    try:
        return load(name)
    finally:
        gc.freeze()
        gc.enable()


def _run_until_signalled(command: Command, arguments: Namespace) -> int:
    """A signal cancels the command, which stops the servers and removes its unfinished file."""
    import asyncio

    import uvloop

    async def supervised() -> int:
        work = asyncio.create_task(execute(command, arguments))
        code = Exit.INTERRUPTED

        def stop(reason: Exit) -> None:
            nonlocal code
            code = reason
            work.cancel()

        for number, reason in _SIGNALS.items():
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, reason)
        await asyncio.wait([work])
        return code if work.cancelled() else work.result()

    return uvloop.run(supervised())
