"""Acting in environments: players, evaluation, recording and video."""
