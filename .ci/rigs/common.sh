# Sourced by each rig. A rig is finished once its `ready` file matches the script that built it.
set -euo pipefail

name=$(basename "$0" .sh)
rig=${XCOMPAT_RIGS:-$HOME/.cache/xcompat-rigs}/$name
recipe=$(cksum <"$0")
# Keep in step with pyproject.toml. torch and numpy differ from rig to rig.
requirements=(cffi charset-normalizer filelock packaging platformdirs rich typer pytest hypothesis)

need_packages() {
    if ! dpkg -s "$@" >/dev/null 2>&1; then
        apt-get -qq update
        DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
            install --no-install-recommends "$@" >/dev/null
    fi
}

conda_prefix() {
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

start() {
    if [ "$(cat "$rig/ready" 2>/dev/null)" = "$recipe" ]; then
        echo "$name: ready in $rig"
        exit 0
    fi
    rm -rf "$rig"
    mkdir -p "$(dirname "$rig")"
}

finish() {
    echo "$recipe" >"$rig/ready"
    echo "$name: built in $rig ($SECONDS s)"
}
