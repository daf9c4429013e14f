#!/usr/bin/env bash
# Usage: scripts/offline.sh DATA RUN [train flags]. IQN with the penalty on 5% of a replay log.
set -euo pipefail
exec coherl train --gin_files iqn_offline.gin --data "${1:?name a dataset}" --base_dir "${2:?name a run folder}" "${@:3}"
