"""For a closed target: lowers what a live plan leaves to XLA. Start with `closure.py`, the last pass.

`expansion.py` first spells operations out in those that the machine has, by the rules in `table.py`.
`costs.py` says when a live plan is closed too.
"""
