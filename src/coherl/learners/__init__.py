"""The ways to learn. Each trains one iteration at a time, behind the interface in `learner.py`."""
