"""A measure: the TD loss's Hessian eigenvalue of the largest size, by power iteration."""

import jax
import optax

import coherl
from coherl import replay


def sharpness(run, steps=20):
    known = run.settings
    data = replay.load(known["Offline.data"] or run.path / "experience", allow_missing_shards=True)
    batch = next(data.transitions(known["Agent.n_step"], known["Agent.gamma"], batch_size=64))
    params, gradient = run.params, jax.grad(lambda params: run.td_loss(batch, params).mean())
    image = optax.tree.random_like(jax.random.key(0), params)
    for _ in range(steps):
        direction = optax.tree.scale(1 / optax.tree.norm(image), image)
        _, image = jax.jvp(gradient, (params,), (direction,))  # the Hessian times the direction
    return {"sharpness": optax.tree.vdot(direction, image)}


if __name__ == "__main__":
    keywords = {"gin_files": "cartpole.gin", "gin_bindings": "Online.log_experience = True"}
    coherl.train("runs/sharpness", agent="dqn_adam", measures=[sharpness], **keywords)
