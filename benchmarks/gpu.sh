#!/bin/sh
# The GPU benchmark on a machine with torch but no network or Jupyter. `make wheels` fetches what it needs beforehand.
set -eu
cd "$(dirname "$0")/.."
carried=$(mktemp -d)
trap 'rm -rf "$carried"' EXIT
for wheel in benchmarks/wheels/*.whl; do
    "${PYTHON:-python3}" -m zipfile --extract "$wheel" "$carried"
done
PYTHONUNBUFFERED=1 PYTHONPATH="$carried" "${PYTHON:-python3}" -m benchmarks.gpu "$@"
