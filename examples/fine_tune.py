"""Offline training on one agent's experience, and then online training from those weights."""

import coherl

CARTPOLE = {"agent": "dqn_adam", "gin_files": "cartpole.gin"}

teacher = coherl.train(
    "runs/teacher", **CARTPOLE, iterations=8, gin_bindings="Online.log_experience = True"
)
offline = coherl.train("runs/offline", **CARTPOLE, iterations=4, data=teacher.path / "experience")
tuned = coherl.train(
    "runs/tuned",
    **CARTPOLE,
    iterations=4,
    init_from=offline.path,
    gin_bindings="Online.epsilon_decay_steps = None",  # or else it would begin with random play
)

for run in (teacher, offline, tuned):
    print(run.path, run.evaluate(episodes=5))
