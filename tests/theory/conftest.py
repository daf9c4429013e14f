import pytest

from coherl.drawing import canvas


@pytest.fixture(autouse=True)
def _small_pictures(monkeypatch):
    """Filling and compressing the pixels takes longer than what these tests compute."""
    monkeypatch.setattr(canvas, "_DOTS_PER_INCH", 30)
