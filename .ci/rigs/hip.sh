#!/bin/bash
# Real HIP runtimes without a GPU (Debian's and conda-forge's HIP 6), and HIP 5 and 6 headers.
source "$(dirname "$0")/common.sh"
need_packages gcc gcc-mingw-w64-x86-64-win32
start

conda_prefix "$rig/conda" hip-runtime-amd=6.3.3

# The runtime is unpacked, not installed, so that other tests still meet a machine without HIP.
mkdir -p "$rig"/apt/{lists/partial,cache/archives/partial,empty,debs}
cd "$rig/apt/debs"
apt-get -qq update
apt-get -qq -o Dir::Cache::archives="$PWD" install --download-only --reinstall --no-install-recommends libamdhip64-5
apt-get -qq download libamdhip64-dev
for package in *.deb; do dpkg -x "$package" "$rig/debian"; done

# Newer headers come from a later Debian suite, with apt state of its own.
mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | grep debian | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$rig/apt/sources.list"
: >"$rig/apt/status"
later=(-qq -o Dir::Etc::sourcelist="$rig/apt/sources.list" -o Dir::Etc::sourceparts="$rig/apt/empty"
    -o Dir::State::lists="$rig/apt/lists" -o Dir::State::status="$rig/apt/status" -o Dir::Cache="$rig/apt/cache")
cd "$rig/apt"
apt-get "${later[@]}" update
apt-get "${later[@]}" download libamdhip64-dev
dpkg -x libamdhip64-dev_*.deb "$rig/later"
cd "$rig"
rm -rf apt
finish
