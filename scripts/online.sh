#!/usr/bin/env bash
# Usage: scripts/online.sh AGENT GAME RUN [train flags]. The paper's online protocol.
set -euo pipefail
exec coherl train --agent "${1:?name an agent}" --game "${2:?name a game}" --base_dir "${3:?name a run folder}" "${@:4}"
