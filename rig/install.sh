# shellcheck shell=bash
# Installs what the suites and the benchmark need. Debian packages go into the system, and the rest into target/rig.

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
CACHE=$TARGET/rig

require_root() {
  ((EUID == 0)) || { echo "$0 must run as root: it installs packages and starts a private Docker engine" >&2; exit 1; }
}

debian_packages() {
  local package wanted=()
  for package; do
    dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || wanted+=("$package")
  done
  if ((${#wanted[@]})); then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${wanted[@]}" >/dev/null
  fi
}

engine_packages() {
  # Debian's own is too old for the stock apps.
  node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' || { echo "$0 needs Node.js 26" >&2; exit 1; }
  debian_packages docker.io iptables iproute2 busybox-static git curl
}

# Puts the Python tools first on PATH.
python_tools() {
  if ! cmp -s "$ROOT/rig/requirements.txt" "$CACHE/python/requirements.txt"; then
    python3 -c 'import ensurepip' 2>/dev/null || debian_packages python3-venv
    python3 -m venv --clear "$CACHE/python"
    "$CACHE/python/bin/pip" install --quiet --requirement "$ROOT/rig/requirements.txt"
    cp "$ROOT/rig/requirements.txt" "$CACHE/python/"
  fi
  PATH=$CACHE/python/bin:$PATH
}

# conda_program NAME: puts it first on PATH.
conda_program() {
  [[ -e $CACHE/$1 ]] || micromamba create --yes --quiet --prefix "$CACHE/$1" --channel conda-forge "$1" >/dev/null
  PATH=$CACHE/$1/bin:$CACHE/$1/sbin:$PATH
}

# conda-forge's nginx is years newer than Debian's, and so the fairer peer.
nginx_program() {
  if command -v micromamba >/dev/null; then conda_program nginx; else debian_packages nginx; fi
}
