# Sourced by the other scripts: creates the project's virtual environment on first use, and prepends it to PATH.
# PYTHON overrides the interpreter, and SFOD_LAVA_VENV the environment's directory.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${SFOD_LAVA_VENV:-$root/.venv}
python_version=$(<"$root/.python-version")
expected_stamp="$(cd "$root" && cat .python-version pyproject.toml hatch_build.py lava-wheels.txt scripts/environment.sh | cksum) $root"

# Prints the executable that the command in "$@" runs. Fails unless its version is $python_version.
resolve_python() {
    "$@" -c 'import sys; print(sys.executable) if "%d.%d" % sys.version_info[:2] == sys.argv[1] else sys.exit(1)' \
        "$python_version" 2>/dev/null
}

# Searches PATH, then pyenv, then uv, which downloads an interpreter if it has none.
find_python() {
    resolve_python "python$python_version" ||
        resolve_python python3 ||
        PYENV_VERSION=$python_version resolve_python pyenv exec python ||
        resolve_python uv run --no-project --python "$python_version" python
}

if [[ ! -f $environment/installed || $(<"$environment/installed") != "$expected_stamp" ]]; then
    if [[ -n ${PYTHON:-} ]]; then
        python=$(resolve_python "$PYTHON") || {
            echo "sfod-lava needs Python $python_version, and PYTHON=$PYTHON is not that version; correct or unset PYTHON" >&2
            exit 2
        }
    else
        python=$(find_python) || {
            echo "sfod-lava needs Python $python_version: run 'uv python install $python_version' or 'pyenv install $python_version', or set PYTHON to its path" >&2
            exit 2
        }
    fi
    if [[ ! -e $environment/pyvenv.cfg ]]; then
        "$python" -m venv "$environment"
    elif ! resolve_python "$environment/bin/python" >/dev/null; then
        echo "$environment is not a Python $python_version environment; delete it and run this command again" >&2
        exit 2
    fi
    echo "Installing sfod-lava into $environment" >&2
    "$environment/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.14.1 >&2
    "$environment/bin/uv" pip install --quiet --compile-bytecode --python "$environment/bin/python" \
        --reinstall-package sfod-lava --editable "$root[dev]"
    echo "$expected_stamp" >"$environment/installed"
fi
export PATH=$environment/bin:$PATH
