"""An online run's log of every step that it has played."""

from coherl import upgrade
from coherl.batch import Spec
from coherl.data import store
from coherl.errors import require
from coherl.learners.learner import Lane
from coherl.play import collect


def require_resumable(run: Lane, spec: Spec, manifest: store.Manifest) -> None:
    """Refuses a log that cannot be picked up where a checkpoint's `manifest` left it."""
    folder = run.claim.folder.experience
    require(
        (folder / store.MANIFEST).is_file(),
        f"{folder} is missing, and the run logs its experience there. Restore it, or choose a new --base_dir.",
    )
    origin = upgrade.DATASET.read(folder / store.MANIFEST).get("origin")
    require(
        isinstance(origin, dict) and origin.get("run_id") == run.run_id,
        f"{folder} belongs to another run. Put this run's own back, or choose a new --base_dir.",
    )
    store.require_resumable(folder, spec, manifest)


def writer(run: Lane, spec: Spec, manifest: store.Manifest | None) -> store.Writer:
    """Drops what was played after `manifest`, so that a resumed run repeats no row."""
    run.claim.require_held()
    if manifest:
        require_resumable(run, spec, manifest)
    return store.Writer(run.claim.folder.experience, spec, run.settings.environment.game, manifest)


def commit(run: Lane, log: store.Writer) -> store.Manifest:
    run.claim.require_held()
    protocol = collect.protocol(run.settings.environment)
    return log.commit({"policy": "online training", "run_id": run.run_id} | protocol)
