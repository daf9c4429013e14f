#!/usr/bin/env bash
# Usage: scripts/study.sh DIR [sweep flags]. The MinAtar study of docs/study.md. The same command again resumes.
set -euo pipefail
out=${1:?name a folder for the study}
shift

coherl sweep --gin_files study_log.gin --base_dir "$out/logs" \
  --gin_bindings "sweep.games = ['MinAtar/Breakout-v1', 'MinAtar/Freeway-v1']" "$@"
for game in Breakout Freeway; do
  logger=("$out"/logs/*"$game"*) data=$out/data/MinAtar/$game-v1 probe=$out/probe/MinAtar/$game-v1
  [ -d "$data" ] || coherl data convert "$logger/experience" "$data" --percent 5
  # Fresh play, since a penalty could lower d_eff on the very states that it trains on and nowhere else.
  [ -d "$probe" ] || coherl collect --policy "$logger" --epsilon 0.1 --steps 20000 --seed 1 --out "$probe"
done

coherl sweep --gin_files study_controls.gin --data "$out/data" --probe_data "$out/probe" --base_dir "$out/runs" "$@"
coherl report "$out/runs" --last 3 --plot td_loss mean_q srank feature_norm dormant_fraction --out "$out/report.html"
