#!/usr/bin/env bash
# Usage: scripts/demo.sh DIR. The shipped Pong agent plays and is probed. Offline IQN then trains on its play, with and
# without the penalty.
set -euo pipefail
out=${1:?name a folder for the demo}
agent=$(dirname "$0")/../examples/trained/pong

mkdir -p "$out"
coherl eval "$agent" --episodes 2 --video "$out/pong.gif"
[ -d "$out/play" ] || coherl collect --policy "$agent" --steps 32768 --out "$out/play"
coherl probe "$agent" --data "$out/play" --out "$out/probe.html"
for alpha in 0 0.1; do
  echo "Training with alpha = $alpha" >&2
  coherl train --base_dir "$out/offline/alpha-$alpha" --gin_files demo.gin --data "$out/play" --alpha "$alpha"
done
coherl report "$out/offline" --out "$out/report.html"
