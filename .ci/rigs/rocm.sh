#!/bin/bash
# AMD's HIP, rocBLAS and MIOpen 7.2 from Debian's experimental suite, unpacked with the glibc that they need.
source "$(dirname "$0")/common.sh"
start

release=7.2
mkdir -p "$rig"/apt/{lists/partial,cache/archives/partial,empty,debs}
cd "$rig/apt/debs"

# That suite moves. Without the release that the tests know, they skip, and the next run looks again.
unavailable() {
    echo "$1" | tee "$rig/unavailable"
    rm -rf "$rig/apt"
    exit 0
}

mirror=$(apt-get indextargets --format '$(REPO_URI)' | grep -v security | grep debian | sed -n 1p)
for suite in sid experimental; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done >../sources.list
: >../status
suites=(-qq -o Dir::Etc::sourcelist="$rig/apt/sources.list" -o Dir::Etc::sourceparts="$rig/apt/empty"
    -o Dir::State::lists="$rig/apt/lists" -o Dir::State::status="$rig/apt/status" -o Dir::Cache="$rig/apt/cache")
apt-get "${suites[@]}" update --error-on=any || unavailable "Debian's sid and experimental suites cannot be read"

plan=$(apt-get "${suites[@]}" install --simulate --no-install-recommends -t experimental libmiopen1) ||
    unavailable "libmiopen1 cannot be installed from Debian's experimental suite"
# The tests' data is 637 MB of tuning results for other cards.
packages=$(sed -nE '/tests-data/d; s/^Inst (\S+) \((\S+).*/\1=\2/p' <<<"$plan")
for needed in libmiopen1 librocblas5 libamdhip64-7; do
    grep -q "^$needed=$release\." <<<"$packages" || unavailable "Debian no longer has $needed $release"
done
# shellcheck disable=SC2086
apt-get "${suites[@]}" download -t experimental $packages libamdhip64-dev libmiopen-dev ||
    unavailable "ROCm $release cannot be downloaded from Debian's experimental suite"

for package in *.deb; do dpkg -x "$package" "$rig/root"; done
cd "$rig"
rm -rf apt
finish
