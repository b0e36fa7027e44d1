"""`python -m tests.soak.release [COMMIT]`: an earlier commit's docs and examples, on today's code.

It needs git's history. The commit is by default the last release.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.versions import RELEASE
from tests.support import documents

TESTS = Path(__file__).parents[1]
PROGRAMS = ["test_docs.py::test_the_code_runs", "test_examples.py"]


def main(commit=RELEASE):
    paths = ["README.md", "docs", "examples"]
    archive = subprocess.check_output(["git", "archive", commit, *paths], cwd=TESTS.parent)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        command = [sys.executable, "-m", "pytest", *(TESTS / test for test in PROGRAMS)]
        command += ["-k", "not test_an_application"]  # which the release does not have
        return subprocess.run(command, env=os.environ | {documents.VARIABLE: folder}).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
