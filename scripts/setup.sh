#!/bin/sh
# Build or update .venv. `make setup` calls this with the Python to try first.
set -eu

fail() {
    echo "make setup: $*" >&2
    exit 1
}

create() {
    for python in "$1" python3.13 python3.12 python3.11 ""; do
        [ -n "$python" ] ||
            fail "scalemark needs Python 3.11 or newer. Name one: make setup PYTHON=/path/to/python"
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv --clear --without-pip .venv
    touch .venv/unfinished
    # Debian and Ubuntu ship ensurepip apart from Python; their pip can stand in for it.
    .venv/bin/python -m ensurepip >/dev/null 2>&1 ||
        "$python" -m pip --python .venv/bin/python install --quiet pip ||
        fail "$python has neither ensurepip nor pip. On Debian or Ubuntu, install python3-venv."
}

rm -f .venv/ready
# pip takes a half-written package for an installed one, so an interrupted build starts afresh.
if [ -e .venv/unfinished ] || ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    create "$1"
fi
echo "Installing scalemark and PyTorch into .venv (about 6 GB; a few minutes the first time)."
.venv/bin/python -m pip install --quiet --disable-pip-version-check \
    --constraint constraints.txt --editable '.[torch,dev]' ||
    fail "pip failed, as it says above. Fix that and run make again; downloads are kept."
rm -f .venv/unfinished
