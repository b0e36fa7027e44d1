"""Between the text and the binary form of values of any type. Read `converter.py` first.

The executor holds some types only as text, and takes every parameter as text.
"""
