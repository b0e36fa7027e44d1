"""Obeys a client's messages as a PostgreSQL backend would. Read `backend.py` first."""
