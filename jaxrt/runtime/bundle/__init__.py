"""Writes a plan as one file for the native engine. Start at `write.py`."""
