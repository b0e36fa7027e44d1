"""The command line. Imports anything."""
