"""The quick part of tests/soak/packaging.py: it borrows this environment's dependencies."""

import sys
import sysconfig
import tarfile

import pytest

from tests.support.packaging import NO_COMPILER, ROOT, build_sdist, check_install, run


@pytest.mark.slow
def test_the_source_package_is_whole_and_installs_without_a_compiler(tmp_path):
    sdist = build_sdist(sys.executable, tmp_path)
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = {"LICENSE", "Makefile", "README.md", "pyproject.toml", "setup.py"} | {
        str(path.relative_to(ROOT))
        for folder in ("asyncexec", "bench", "docs", "examples", "scripts", "tests")
        for path in (ROOT / folder).rglob("*.*")
        if path.suffix not in (".c", ".pyc", ".so") and "__pycache__" not in path.parts
    }
    assert not needed - packed
    assert not [name for name in packed if name.endswith((".c", ".pyc", ".so"))]

    site = tmp_path / "site"
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--no-compile")
    pip = (sys.executable, "-m", "pip", "install", *options, "--target", site)
    run(*pip, sdist, cwd=tmp_path, **NO_COMPILER)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"asyncexec", "bin"}
    # Without `site`, whose hook for an editable install would supply the checkout's decoder.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    paths = f"{site}:{sysconfig.get_path('purelib')}:{sysconfig.get_path('platlib')}"
    check_install(python, tmp_path, compiled=False, PYTHONPATH=paths)
