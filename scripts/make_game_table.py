"""Rebuilds src/coherl/games/games.json: `python scripts/make_game_table.py OLD_ROMS`.

OLD_ROMS is the folder atari_py/atari_roms of atari-py 0.2.5's wheel, whose ROMs made the public data.
The other ROMs are those of the installed ale-py.
"""

import collections
import contextlib
import json
import sys
import zlib
from pathlib import Path

import ale_py
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from coherl.envs import roms

TWO_PLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
WITHOUT_PUBLIC_DATA = {"adventure", "defender", "kaboom"}  # though atari-py had them
CLEARLY_DIFFERENT = 0.03  # share of pixels; no game lies between 0.01 and 0.08


def play(rom: str, file: Path | None) -> tuple[int, set[int]]:
    """The number of actions, and the checksums of the frames that open episodes."""
    with roms.loading(file) if file else contextlib.nullcontext():
        env = AtariVectorEnv(
            rom, 1, noop_max=0, use_fire_reset=False, max_num_frames_per_episode=120
        )
    frames = [env.reset(seed=0)[0][0, -1]]
    for _ in range(3):  # later episodes can open differently from the first
        for _ in range(20):
            env.step(np.ones(1, np.int32))
        frames.append(env.reset()[0][0, -1])
    return int(env.single_action_space.n), {
        zlib.crc32(f.tobytes()) for f in frames if f.min() != f.max()
    }


def random_play(rom: str, file: Path) -> np.ndarray:
    """The frames of 300 fixed random actions."""
    with roms.loading(file):
        env = AtariVectorEnv(rom, 1, noop_max=0, use_fire_reset=False, stack_num=1)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.single_action_space.n, size=(300, 1))
    return np.array([env.step(action)[0] for action in actions])


def facts(rom: str) -> dict:
    actions, openings = play(rom, None)
    old, public = Path(sys.argv[1]) / f"{rom}.bin", {}
    if old.is_file() and rom not in WITHOUT_PUBLIC_DATA:
        public = {"public_md5": roms.checksum(old.read_bytes())}
        if old.read_bytes() != ale_py.roms.get_rom_path(rom).read_bytes():
            openings |= play(rom, old)[1]
            bundled = ale_py.roms.get_rom_path(rom)
            if (random_play(rom, old) != random_play(rom, bundled)).mean() > CLEARLY_DIFFERENT:
                public["public_looks_different"] = True
    return {"rom": rom, "actions": actions, "openings": sorted(openings), **public}


playable = sorted(set(ale_py.roms.get_all_rom_ids()) - TWO_PLAYER_ONLY)
table = {rom.title().replace("_", ""): facts(rom) for rom in playable}
owners = collections.Counter(checksum for game in table.values() for checksum in game["openings"])
for game in table.values():
    game["openings"] = [checksum for checksum in game["openings"] if owners[checksum] == 1]
lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(game)}" for name, game in table.items())
(Path(__file__).parents[1] / "src/coherl/games/games.json").write_text(f"{{\n{lines}\n}}\n")
