"""Runs what the pulse pass makes: streams, and pools of them."""
