"""`coherl sweep`: a grid in gin, its checked cells, their folders, and two executors. See docs/sweeps.md."""
