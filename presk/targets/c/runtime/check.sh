#!/bin/sh
# Compares the built program with what presk computed. RUN may name an emulator.
set -e
cd "$(dirname "$0")/.."

fail() {
  echo "check failed: $1" >&2
  exit 1
}
same() { cmp "$1" "$2" || fail "$1 differs from $2"; }
passed() { echo "check passed: the bytes are those of presk's native run"; }

