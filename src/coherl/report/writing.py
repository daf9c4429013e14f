"""From runs to files: the page, and beside it a folder of PDF figures and CSV tables."""

import os
from pathlib import Path

from coherl.drawing import canvas
from coherl.errors import require
from coherl.report import figures, page, tables
from coherl.report.analysis import Analysis
from coherl.support import files, progress
from coherl.support.messages import log


def folder_of(out: Path) -> Path:
    return out.with_name(f"{out.stem}_files")


def require_writable(out: Path) -> None:
    is_html = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    require(is_html, f"--out {out} must name an HTML file, such as report.html.")
    existing = next(path for path in (folder_of(out), *out.parents) if path.exists())
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    require(is_writable, f"{existing} is not a folder that can be written to. Change --out.")


def write(analysis: Analysis, notes: list[str], out: Path) -> None:
    """Makes everything before it writes anything, so that a failure leaves an earlier report whole."""
    folder, images = folder_of(out), {}
    # A folder's name need not be UTF-8.
    beside = {name: text.encode(errors="replace") for name, text in tables.all_of(analysis).items()}
    with canvas.style(), progress.track("Drawing", len(figures.ALL), "figures") as advance:
        for name, draw in figures.ALL.items():
            if figure := draw(analysis):
                images[name], beside[f"{name}.pdf"] = canvas.saved(figure)
            advance(1)
    text = page.render(analysis, notes, images, folder.name, beside)

    folder.mkdir(parents=True, exist_ok=True)
    for name, content in beside.items():
        files.write_atomic(folder / name, content)
    _remove_outdated(out, [folder / f"{name}.pdf" for name in figures.ALL if name not in images])
    files.write_atomic(out, text.encode(errors="replace"))


def _remove_outdated(out: Path, undrawn: list[Path]) -> None:
    """An earlier report's figure must not pass for one of these runs. It is ours if the earlier page links to it."""
    earlier_page = out.read_bytes() if out.is_file() else b""
    for figure in filter(Path.exists, undrawn):
        if f"/{figure.name}".encode() in earlier_page:
            figure.unlink()
        else:
            log.warning(f"{figure} is not part of this report, and was left as it is.")
