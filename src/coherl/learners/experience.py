"""An online run's log of every step that it has played."""

from dataclasses import dataclass

from coherl.batch import Spec
from coherl.data import store
from coherl.errors import require
from coherl.runs.claim import Claim
from coherl.settings import Environment
from coherl.support import files


@dataclass(frozen=True)
class ExperienceLog:
    claim: Claim
    run_id: str | None
    spec: Spec
    environment: Environment

    def require_sound(self, manifest: store.Manifest) -> None:
        """Refuses a log that cannot be picked up where a checkpoint's `manifest` left it."""
        folder = self.claim.folder.experience
        require(
            (folder / store.MANIFEST).is_file(),
            f"{folder} is missing, and the run logs its experience there. Restore it, or choose a new --base_dir.",
        )
        origin = files.read_versioned(folder / store.MANIFEST, store.FORMAT_VERSION).get("origin")
        require(
            isinstance(origin, dict) and origin.get("run_id") == self.run_id,
            f"{folder} belongs to another run. Put this run's own back, or choose a new --base_dir.",
        )
        store.require_resumable(folder, self.spec, manifest)

    def open(self, manifest: store.Manifest | None) -> store.Writer:
        """Drops what was played after `manifest`, so that a resumed run repeats no row."""
        self.claim.require_held()
        if manifest:
            self.require_sound(manifest)
        return store.Writer(
            self.claim.folder.experience, self.spec, self.environment.game, manifest
        )

    def commit(self, writer: store.Writer) -> store.Manifest:
        self.claim.require_held()
        return writer.commit(
            {"policy": "online training", "run_id": self.run_id, **vars(self.environment)}
        )
