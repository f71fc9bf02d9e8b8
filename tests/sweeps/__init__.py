"""Checks over everything that a library ships, each behind a make target."""
