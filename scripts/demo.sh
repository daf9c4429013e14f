#!/usr/bin/env bash
# Usage: scripts/demo.sh DIR. Records play, trains offline IQN with and without the penalty, and reports.
set -euo pipefail
out=${1:?name a folder for the demo}

[ -d "$out/data" ] || coherl collect --game Asterix --steps 20000 --out "$out/data"
for alpha in 0 0.1; do
  echo "Training with alpha = $alpha" >&2
  coherl train --base_dir "$out/runs/alpha-$alpha" --gin_files demo.gin --data "$out/data" --alpha "$alpha"
done
coherl report "$out/runs" --out "$out/report.html"
