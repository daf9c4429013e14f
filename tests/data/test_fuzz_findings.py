import pytest

from coherl.errors import UserError

import fuzz

FINDINGS = sorted(fuzz.FINDINGS.glob("*/*"))  # whatever atheris saves there becomes a test


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name[:14]}")
def test_what_once_crashed_a_parser_is_refused(path, tmp_path):
    with pytest.raises(UserError):
        fuzz.TARGETS[path.parent.name](path.read_bytes(), tmp_path)


@pytest.mark.parametrize("target", fuzz.TARGETS.values())
def test_the_fuzzer_starts_from_sound_input(target, tmp_path):
    for seed in fuzz.seeds(target, tmp_path / "seed"):
        target(seed, tmp_path)
        with pytest.raises(UserError):
            target(seed[:-1], tmp_path)
