"""Parses the command line and runs a command."""

import argparse
import sys
from collections.abc import Sequence

from asyncexec.cli import demo
from asyncexec.errors import Error

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m asyncexec", description="Query many PostgreSQL databases as one."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    commands.add_parser(
        "demo", help="query four throwaway shards behind slow links, in turn and concurrently"
    ).set_defaults(run=demo.run)
    parsed = parser.parse_args(arguments)
    try:
        parsed.run()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
