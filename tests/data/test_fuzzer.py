import pytest

from coherl.errors import UserError

import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS.values())
def test_the_fuzzer_starts_from_sound_input(target, tmp_path):
    for seed in fuzz.seeds(target, tmp_path / "seed"):
        target(seed, tmp_path)
        with pytest.raises(UserError):
            target(seed[:-1], tmp_path)
