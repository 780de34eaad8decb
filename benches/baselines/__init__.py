"""The same work in other tools. `peers.py` runs each `main` in a process of its own."""
