"""The settings that say which environment is played, and by which rules."""

from dataclasses import dataclass

from coherl import games
from coherl.envs.observations import LayoutName
from coherl.errors import require
from coherl.support import ranges

FRAMES_PER_STEP = 4
MAX_EPISODE_STEPS = 27_000
VARIANT = ("mode", "difficulty")


@dataclass(frozen=True)
class Environment:
    game: str | None = None  # None takes it from the data
    sticky: float = games.STICKY  # Atari's chance, at each frame, of repeating the last action
    max_episode_steps: int = MAX_EPISODE_STEPS  # reaching it truncates the episode
    rom: str | None = None  # a file, or a folder of them; None is the ROM that ale-py bundles
    noop_frames: int = 0  # an Atari episode starts with a random number of idle frames below this
    full_action_set: bool = False  # all of the joystick's actions, and not only the game's
    max_pool: bool = True  # an Atari frame is the brighter of a step's last two screens
    mode: int | None = None  # one of an Atari game's variants; None is its default
    difficulty: int | None = None  # likewise
    env_spec: str | None = None  # Gymnasium's EnvSpec as JSON; None plays the game as registered
    layout: LayoutName = "auto"  # how observations become frames, outside Atari

    def __post_init__(self) -> None:
        ranges.shares(self, "sticky")
        ranges.at_least(self, max_episode_steps=1, noop_frames=0)
        ranges.below(self, max_episode_steps=2**29, noop_frames=2**20)
        for name in self.variant:
            message = f"{self.game} is not an Atari game, so it takes no Environment.{name}."
            require(self.game is None or self.is_atari, message)

    @property
    def variant(self) -> dict[str, int]:
        """Those of `VARIANT` that are set."""
        return {name: value for name in VARIANT if (value := getattr(self, name)) is not None}

    @property
    def is_atari(self) -> bool:
        return games.find(self.game or "") is not None
