"""A run's weights, settings and metrics, as a small folder to share. It opens as a run does, but trains no further."""

import shutil
from pathlib import Path

from coherl.agents.definition import LOSS_PARAMS
from coherl.gin_text.syntax import from_text, to_text
from coherl.runs import checkpoints, identity, tracking
from coherl.runs.folder import RunFolder
from coherl.support import files


def export(folder: RunFolder, checkpoint: checkpoints.Checkpoint, out: Path) -> None:
    """Writes one of the run's checkpoints to `out`. Of each path in the record, only the last part is kept."""
    own = folder.whole_record()
    values = tracking.without_folders(
        {name: from_text(text) for name, text in own["settings"].items()}
    )
    settings = {name: to_text(value) for name, value in values.items()}
    record = tracking.without_folders(own) | {"settings": settings, "is_export": True}
    weights = {
        name: array
        for name, array in checkpoint.stored().items()
        if name.startswith("params/") and not name.startswith(f"params/{LOSS_PARAMS}/")
    }
    with files.new_folder(out) as draft:
        exported = RunFolder(draft)
        config_text = identity.rewritten(folder.config_path.read_text(), settings)
        exported.write_start(config_text, record)
        exported.write_metrics(folder.metrics()[: checkpoint.iteration + 1])
        notes = {name: checkpoint.notes[name] for name in ("run_id", "updates")}
        checkpoints.finish(
            checkpoints.begin(exported.checkpoints, checkpoint.iteration), weights, notes
        )
        if folder.saved_code.exists():
            shutil.copytree(folder.saved_code, exported.saved_code)
