#!/bin/sh
# Installs the missing packages of test/system-packages.txt, where that needs no password.
set -eu
wanted=$(grep -v '^#' "$(dirname "$0")/../test/system-packages.txt")

if ! command -v apt-get >/dev/null; then
  echo "No apt-get here. Some tests skip unless these are installed:" $wanted
  exit 0
fi
missing=
for package in $wanted; do
  dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ]; then
  as_root=
elif sudo -n true 2>/dev/null; then
  as_root=sudo
else
  echo "Some tests skip until you run: sudo apt-get install$missing"
  exit 0
fi
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
