#!/usr/bin/env bash
# Runs the kernels' tests on an emulated Arm CPU, which shows that they are right, and not how quick.
# It needs Debian 12, with the packages qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Arm's Python, unpacked beside the system and not into it.
mkdir -p "$work"/{lists,archives}/partial
touch "$work/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
    -o Dir::State="$work" -o Dir::State::status="$work/status" -o Dir::Cache="$work")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6
for package in "$work"/archives/*.deb; do dpkg-deb --extract "$package" "$work/root"; done
.venv/bin/python -m pip install --quiet --target "$work/site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 hypothesis numpy pytest "tokenizers<1"

CC=aarch64-linux-gnu-gcc PYTHONPATH="src:$work/site" qemu-aarch64 -cpu neoverse-n1 -L "$work/root" \
    "$work/root/usr/bin/python3.11" -m pytest --noconftest -p no:cacheprovider -v -k "not sanitizers" \
    tests/runtimes/test_native_kernels.py
