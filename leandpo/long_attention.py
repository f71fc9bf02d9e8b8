"""Now in attention.py."""
