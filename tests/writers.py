"""Plain writers of the public formats, so that tests can store any play in each. They share no code with coherl."""

import gzip
import io
import shutil
from typing import NamedTuple

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from PIL import Image
from tensorboardX.record_writer import masked_crc32c

from support import DOPAMINE, FIXTURES, crc

RL_UNPLUGGED = FIXTURES / "rl_unplugged"
RAW = RL_UNPLUGGED / "raw/atari_episodes_ordered/Asterix"
ORDERED = RL_UNPLUGGED / "tfds_tfrecord/rlu_atari_checkpoints_ordered/Asterix_run_1/1.1.0"
SHUFFLED = RL_UNPLUGGED / "tfds_tfrecord/rlu_atari/Asterix_run_1/1.3.0"
ARRAY_RECORD = RL_UNPLUGGED / "tfds_array_record/rlu_atari/Asterix_run_1/1.3.0"
REPLAY_LOGS = DOPAMINE / "replay_logs"
ARRAYS = ("observation", "action", "reward", "terminal")


class Episode(NamedTuple):
    frames: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminal: bool = True


def play(lengths, seed=0):
    """Episodes whose frames carry their step's number, counted from 1, in their first two pixels."""
    rng, steps = np.random.default_rng(seed), np.arange(1, sum(lengths) + 1)
    frames = np.zeros((len(steps), 84, 84), np.uint8)
    frames[:, 0, 0], frames[:, 0, 1] = divmod(steps, 256)
    columns = (frames, rng.integers(4, size=len(steps)), rng.integers(-1, 2, size=len(steps)))
    return [
        Episode(*parts)
        for parts in zip(*(np.split(c, np.cumsum(lengths)[:-1]) for c in columns), strict=True)
    ]


def steps_of(dataset):
    corner = dataset.frames.get(np.arange(len(dataset)))[:, 0, :2].astype(int)
    return (corner @ [256, 1]).tolist()


def transitions(dataset, n_step=3):
    return [
        (crc(state), int(action), float(reward), float(discount), crc(following))
        for batch in dataset.transitions(n_step)
        for state, action, reward, discount, following in zip(*batch, strict=True)
    ]


def copy(folder, to):
    return shutil.copytree(folder, to, copy_function=shutil.copyfile)


def save(path, array):
    with gzip.open(path, "wb", compresslevel=1) as file:
        np.save(file, array)


def load(path):
    with gzip.open(path) as file:
        return np.load(file)


def unzip(path, suffix=""):
    content = gzip.decompress(path.read_bytes())
    path.unlink()
    path.with_name(path.name.removesuffix(".gz") + suffix).write_bytes(content)


def dqn_replay(folder, episodes, capacity, closing=True):
    """Logs as DQN-Replay was logged: a ring, saved whenever its cursor reaches the last row, and at the end."""
    folder.mkdir(parents=True)
    ring = [
        np.zeros((capacity, 84, 84), np.uint8),
        *(np.zeros(capacity, t) for t in ("i4", "f4", "u1")),
    ]
    count, shards = 0, []

    def log(add_count):
        for name, array in zip(ARRAYS, ring, strict=True):
            save(folder / f"$store$_{name}_ckpt.{len(shards)}.gz", array)
        save(folder / f"add_count_ckpt.{len(shards)}.gz", np.array(add_count))
        shards.append(add_count)

    for episode in episodes:
        ends = np.arange(len(episode.frames)) == len(episode.frames) - 1  # also at a time limit
        for row in [(0, 0, 0, 0)] * 3 + list(zip(*episode[:3], ends, strict=True)):
            for array, value in zip(ring, row, strict=True):
                array[count % capacity] = value
            count += 1
            if count % capacity == capacity - 1:
                log(count)
    if closing:
        log(count % capacity)
    return folder


def d4rl(replay_logs, folder):
    """The same bytes as d4rl-atari names them. It has no shard 0 and no add_count."""
    for path in replay_logs.glob("$store$*"):
        name, shard, _ = path.name.removeprefix("$store$_").replace("_ckpt", "").split(".")
        if shard != "0":
            (folder / shard).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / shard / f"{name}.gz")
    return folder


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(features):
    def feature(values):
        if isinstance(values, list):
            return field(1, b"".join(field(1, value) for value in values))
        if values.dtype.kind == "f":
            return field(2, field(1, values.astype("<f4").tobytes()))
        return field(3, field(1, b"".join(map(varint, values.tolist()))))

    return field(
        1,
        b"".join(
            field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in features.items()
        ),
    )


def png(frame):
    Image.fromarray(frame).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def raw_features(episode, checkpoint=0, number=0):
    discounts = np.append(np.ones(len(episode.frames) - 1), 1.0 - episode.terminal)
    return {
        "checkpoint_idx": np.array([checkpoint]),
        "episode_idx": np.array([number]),
        "observations": [png(frame) for frame in episode.frames],
        "actions": episode.actions,
        "unclipped_rewards": episode.rewards.astype(float),
        "discounts": discounts,
    }


def checked(content):
    return content + masked_crc32c(content).to_bytes(4, "little")


def tfrecord(records):
    return b"".join(
        checked(len(record).to_bytes(8, "little")) + checked(record) for record in records
    )


def rl_unplugged(folder, checkpoints, run=1):
    folder.mkdir(parents=True, exist_ok=True)
    for checkpoint, episodes in enumerate(checkpoints):
        records = [
            example(raw_features(episode, checkpoint, number))
            for number, episode in enumerate(episodes)
        ]
        (folder / f"run_{run}-{checkpoint:05}-of-{len(checkpoints):05}").write_bytes(
            gzip.compress(tfrecord(records))
        )
    return folder


def emulated(game, max_steps, sticky=0.25, seed=0, **options):
    """One episode of random play, straight from ale-py. Rewards are clipped."""
    env = AtariVectorEnv(
        game, 1, repeat_action_probability=sticky, noop_max=0, use_fire_reset=False, **options
    )
    rng, shown, rows = np.random.default_rng(seed), env.reset(seed=seed)[0], []
    for action in rng.integers(env.single_action_space.n, size=(max_steps, 1)):
        frame, (shown, reward, ended, _, _) = shown[0, -1], env.step(action)
        rows.append((frame, action[0], reward[0]))
        if ended[0]:
            break
    return Episode(*map(np.array, zip(*rows, strict=True)), terminal=bool(ended[0]))


def with_rewards_early(episode):
    """As the published files of RL Unplugged hold them."""
    return episode._replace(rewards=np.append(episode.rewards[1:], 0))
