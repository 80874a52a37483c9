"""From a file to a list of checked nodes, and the interpreter of that list. Start at `nodes.py`."""
