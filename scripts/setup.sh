#!/usr/bin/env bash
# Makes .venv with the package built in it, and installs whatever that needs.
# Usage: scripts/setup.sh [EXTRAS], where EXTRAS is a list such as test,lint.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
  command -v apt-get >/dev/null || return 1
  as_root apt-get update -qq &&
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# Usage: conda_install DIRECTORY PACKAGE
conda_install() {
  local tool
  tool=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  "$tool" create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge "$2"
}

has_compiler() {
  command -v cc >/dev/null &&
    [ -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]
}

has_postgres() {
  [ ! -d .postgres/bin ] || export ASYNCEXEC_POSTGRES_BIN=${ASYNCEXEC_POSTGRES_BIN:-$PWD/.postgres/bin}
  .venv/bin/python -c 'from asyncexec.testing import Cluster; Cluster()' 2>/dev/null
}

has_pgbouncer() {
  PATH=$PATH:/usr/sbin:/usr/local/sbin command -v pgbouncer >/dev/null
}

has_minio() {
  command -v "${ASYNCEXEC_MINIO:-minio}" >/dev/null || [ -x .minio/bin/minio ]
}

# The tests start their own, so the service that the package brings is not wanted.
install_pgbouncer() {
  apt_install pgbouncer || return 1
  as_root service pgbouncer stop >/dev/null 2>&1 || true
  as_root update-rc.d pgbouncer disable >/dev/null 2>&1 || true
  as_root systemctl disable --now pgbouncer >/dev/null 2>&1 || true
}

# Those that the server's tests run, beside the ones that pip installs.
install_clients() {
  local lacking=()
  command -v javac >/dev/null || lacking+=(default-jdk-headless)
  [ -e /usr/share/java/postgresql.jar ] || lacking+=(libpostgresql-jdbc-java)
  command -v npm >/dev/null || lacking+=(npm)
  [ ${#lacking[@]} = 0 ] || apt_install --no-install-recommends "${lacking[@]}" || return 1
  [ -d .node/node_modules/pg-cursor ] ||
    npm install --silent --no-audit --no-fund --no-save --prefix .node pg@8 pg-cursor@2
}

# Usage: install_test_servers EXTRAS
install_test_servers() {
  if [[ ,$1, == *,test,* ]]; then
    has_pgbouncer || install_pgbouncer ||
      echo "PgBouncer could not be installed, so its tests will fail until it is on PATH." >&2
    command -v openssl >/dev/null || apt_install openssl ||
      echo "openssl could not be installed, so the tests of TLS will fail." >&2
    install_clients ||
      echo "Java with pgJDBC, or node with pg, could not be installed, so their tests will fail." >&2
  fi
  if [[ ,$1, == *,test,* || ,$1, == *,bench,* ]]; then
    has_minio || conda_install .minio minio-server ||
      echo "MinIO could not be installed (that needs micromamba, mamba or conda), so the tests of" \
        "S3 will fail until it is on PATH or ASYNCEXEC_MINIO names it." >&2
  fi
}

command -v "$python" >/dev/null || apt_install python3
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "asyncexec needs Python 3.11 or later; name one with PYTHON=..." >&2
  exit 1
}
has_compiler || apt_install gcc python3-dev ||
  echo "No C compiler could be installed, so the decoder will be the slow one." >&2
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  "$python" -m venv .venv
fi
# These wait mostly for the network, so they run beside pip.
install_test_servers "${1:-}" &
installing=$!
# The pip that Python brings is slow to resolve the extras' many packages.
[ -z "${1:-}" ] || .venv/bin/pip install --quiet --upgrade pip
.venv/bin/pip install --quiet --editable ".${1:+[$1]}"
# As a plain install would. Where Python may not write bytecode, each start would compile it all.
.venv/bin/python -m compileall -q asyncexec
wait "$installing"

if ! has_postgres; then
  # Root runs the server as another user, who may not be able to read this directory.
  if [ "$(id -u)" = 0 ]; then
    apt_install postgresql || conda_install .postgres postgresql || true
  else
    conda_install .postgres postgresql || apt_install postgresql || true
  fi
  has_postgres || {
    echo "Install PostgreSQL 14 or later, or set ASYNCEXEC_POSTGRES_BIN to its bin directory." >&2
    exit 1
  }
fi
