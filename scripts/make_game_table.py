"""Rebuilds src/coherl/tables/games.json from the ROMs in the installed ale-py."""

import collections
import json
import zlib
from pathlib import Path

import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

TWO_PLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}


def facts(rom: str) -> dict:
    env = AtariVectorEnv(rom, 1, noop_max=0, use_fire_reset=False, max_num_frames_per_episode=120)
    frames = [env.reset(seed=0)[0][0, -1]]
    for _ in range(3):  # later episodes can open differently from the first
        for _ in range(20):
            env.step(np.ones(1, np.int32))
        frames.append(env.reset()[0][0, -1])
    openings = sorted({zlib.crc32(frame.tobytes()) for frame in frames if frame.min() != frame.max()})
    return {"rom": rom, "actions": int(env.single_action_space.n), "openings": openings}


table = {rom.title().replace("_", ""): facts(rom) for rom in sorted(set(roms.get_all_rom_ids()) - TWO_PLAYER_ONLY)}
owners = collections.Counter(checksum for game in table.values() for checksum in game["openings"])
for game in table.values():
    game["openings"] = [checksum for checksum in game["openings"] if owners[checksum] == 1]
lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(game)}" for name, game in table.items())
(Path(__file__).parents[1] / "src/coherl/tables/games.json").write_text(f"{{\n{lines}\n}}\n")
