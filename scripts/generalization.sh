#!/usr/bin/env bash
# Usage: scripts/generalization.sh DIR [sweep flags]. The first study of docs/study.md. The same command again resumes.
set -euo pipefail
out=${1:?name a folder for the study}
shift

coherl sweep --gin_files study_pqn_log.gin --base_dir "$out/logs" "$@"
for game in Breakout SpaceInvaders; do
  logger=("$out"/logs/*"$game"*) data=$out/data/MinAtar/$game-v1 probe=$out/probe/MinAtar/$game-v1
  [ -d "$data" ] || coherl data convert "$logger/experience" "$data"
  # Fresh play, so that no run has trained on the probe's states.
  [ -d "$probe" ] || coherl collect --policy "$logger" --epsilon 0.1 --steps 20000 --seed 1 --out "$probe"
done

coherl sweep --gin_files study_generalization.gin --data "$out/data" --probe_data "$out/probe" --base_dir "$out/runs" "$@"
