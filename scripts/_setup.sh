# Sourced by the other scripts. Makes sure that .venv has nnsched and its development tools, and activates it.
set -eu

if [ "$(uname -s)" != Linux ]; then
    echo "nnsched runs only on Linux; this is $(uname -s)" >&2
    exit 1
fi

cd "$(dirname "$0")/.."
export ORT_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 HF_HUB_DISABLE_TELEMETRY=1
unset PYTHONDONTWRITEBYTECODE  # or every worker would compile nnsched anew
venv=${NNSCHED_VENV:-$PWD/.venv}

# The stamp is written last, so an install that was interrupted is done again.
wanted=$({ pwd; cat pyproject.toml; } | cksum)
if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.version_info < (3, 11) and sys.exit("nnsched needs Python 3.11 or later; set PYTHON")'
    echo "Setting up $venv" >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --editable '.[dev]' >&2  # most of it is never imported
    echo "$wanted" >"$venv/stamp"
fi
export PATH="$venv/bin:$PATH"
