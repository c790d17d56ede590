# What the scripts in this folder share. They need Debian, root and micromamba.
# Sourcing this moves to the top of the repository and makes $work, which is removed on exit.
# shellcheck shell=bash
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/.."
top=$PWD

# Without cached bytecode, each of the hundreds of workers that the tests start compiles Ray anew.
unset PYTHONDONTWRITEBYTECODE

work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
export MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$work/mamba}

say() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

apt_install() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# conda_install FOLDER CONDA_PLATFORM PACKAGE...
conda_install() {
    micromamba create -q -y -p "$1" --platform "$2" --override-channels -c conda-forge "${@:3}"
}

# uv_install ARG...: like `pip install`, but faster, and able to install for another platform.
uv_install() {
    [ -d "$work/uv" ] || python3 -m pip install -qq --target "$work/uv" uv
    "$work/uv/bin/uv" pip install -q ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"
}

# newest_in_dist PATTERN: the path of the last file with such a name that .ci/wheels built.
newest_in_dist() { find "$top/dist" -name "$1" -exec ls -t {} + | sed -n 1p; }

# newest_wheel TAG: the same for a wheel with a tag like this one.
newest_wheel() { newest_in_dist "*-$1*.whl"; }

# copy_files FOLDER [PATH...]: copy the repository's files, or those under the paths, but no build.
copy_files() {
    mkdir -p "$1"
    git ls-files -z --cached --others --exclude-standard -- "${@:2}" | xargs -0 cp --parents -t "$1"
}

# loopback COMMAND...: run a command that starts Ray, with no network but 127.0.0.1.
loopback() { "$top/../shared/bin/loopback" "$@"; }

# check TITLE COMMAND...: run one check. A failure does not stop those after it, but fails `verdict`.
failures=()
check() {
    say "$1"
    set +e
    (set -e; "${@:2}")
    local status=$?
    set -e
    [ $status = 0 ] || failures+=("$1")
}

verdict() {
    [ ${#failures[@]} = 0 ] || { say "Failed:"; printf '   %s\n' "${failures[@]}"; exit 1; }
    say "All checks passed"
}
