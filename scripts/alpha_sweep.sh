#!/usr/bin/env bash
# Usage: scripts/alpha_sweep.sh DATA DIR [sweep flags]. The sweep over alpha; DATA holds a dataset for each game.
set -euo pipefail
exec coherl sweep --gin_files alpha_sweep.gin --data "${1:?name the folder of datasets}" --base_dir "${2:?name a folder for the runs}" "${@:3}"
