# Sourced by the other scripts: finds a Python and keeps virtual environments up to date.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# find_python MINOR [LAST]: prints the first Python that is 3.MINOR or newer, up to 3.LAST.
find_python() {
  local candidate
  for candidate in "${PYTHON:-python3}" python3.{12,13,14,11} \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-9]*/bin/python; do
    if "$candidate" -c "import sys; sys.exit(not (3, $1) <= sys.version_info[:2] <= (3, ${2:-99}))" \
      2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "Python 3.$1$([ $# -gt 1 ] || echo " or newer") was not found. Install it, or name it in \$PYTHON." >&2
  return 1
}

# requirements_of EXTRA: prints those of an extra in pyproject.toml, one to a line.
requirements_of() {
  "$(find_python 11)" -c '
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
print(*project["optional-dependencies"][sys.argv[2]], sep="\n")' "$root/pyproject.toml" "$1"
}

# extend_tests FOLDER EXTRA PIP_ARGUMENTS...: installs the extra, and takes all else from .venv-test.
extend_tests() {
  local base=$root/.venv-test/bin/python wanted
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  mapfile -t wanted < <(requirements_of "$2")
  install_into "$1" "$base" "${wanted[@]}" "${@:3}"
  "$base" -c "$packages" >"$("$1/bin/python" -c "$packages")/test-tools.pth"
}

# install_into FOLDER PYTHON PIP_ARGUMENTS...: does nothing if that is what FOLDER already holds.
install_into() {
  local folder=$1 python=$2 wanted
  shift 2
  wanted=$(echo "$root $python $*" | cat - "$root/pyproject.toml" | cksum)
  [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
  echo "Installing into $folder ..." >&2
  if "$python" -c "import ensurepip" 2>/dev/null; then
    "$python" -m venv --clear "$folder"
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
  elif "$python" -m pip --version >/dev/null 2>&1; then # Debian ships ensurepip separately
    "$python" -m venv --clear --without-pip "$folder"
    "$python" -m pip --python "$folder/bin/python" install --quiet "$@" >&2
  else
    echo "$python has no pip. On Debian and Ubuntu: apt install python3-venv" >&2
    return 1
  fi
  echo "$wanted" >"$folder/installed"
}
