"""COPY's formats: compiled, or in plain Python where that was not built. See `plain.py`."""

try:
    from asyncexec.server.copy.lines._compiled import join, split
except ImportError:
    from asyncexec.server.copy.lines.plain import join, split

__all__ = ["join", "split"]
