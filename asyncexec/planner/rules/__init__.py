"""The optimisations, one to a file. `reduce.RULES` has the order in which they are tried.

A rule gives a query's replacement, or None where it does not apply. Tests turn each one off by its
file's name, and the answers must not change.
"""
