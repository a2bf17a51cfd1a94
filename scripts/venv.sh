# Sourced by the other scripts. `use_venv EXTRAS` installs this checkout, again only when something
# that the install depends on has changed. STAGELINE_VERSIONS says how:
#   pinned  (the default) editable, into .venv, with the versions in constraints.txt
#   newest  from a wheel, into .venv-newest, with the newest versions that pyproject.toml allows
#   lowest  from a wheel, into .venv-lowest, with its floors
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
versions=${STAGELINE_VERSIONS:-pinned}
case $versions in
    pinned) venv=${STAGELINE_VENV:-$root/.venv} ;;
    newest | lowest) venv=${STAGELINE_VENV:-$root/.venv-$versions} ;;
    *) echo "STAGELINE_VERSIONS is '$versions'; use pinned, newest or lowest." >&2 && exit 2 ;;
esac
# Only llama.cpp's core library is used, and the rest takes minutes to build.
export CMAKE_ARGS="-DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF ${CMAKE_ARGS:-}"

use_venv() {
    local stamp=$venv/installed-${1:-base} inputs
    inputs=$(cd "$root" && "inputs_$versions" | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ]; then
        echo "Installing Stageline into $venv" >&2
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        "install_$versions" "${1:+[$1]}" >&2
        echo "$inputs" > "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}

inputs_pinned() { cat pyproject.toml setup.py constraints.txt stages/kernels/cpu/csrc/*; }
inputs_lowest() {
    cat pyproject.toml setup.py
    find stageline coordinator cluster stages -type f ! -name '*.pyc' ! -name '*.so' -exec cat {} +
}
inputs_newest() { inputs_lowest && date +%F; }

install_pinned() { "$venv/bin/pip" install --quiet -c "$root/constraints.txt" -e "$root$1"; }
install_newest() { install_wheel "$1" --upgrade --upgrade-strategy eager; }
install_lowest() {
    sed -nE 's/^ +"([^"]+)>=([0-9.]+),<.*/\1==\2/p' "$root/pyproject.toml" > "$venv/floors.txt"
    install_wheel "$1" -c "$venv/floors.txt"
}

install_wheel() {
    rm -rf "$venv/wheel"
    "$venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$venv/wheel" "$root"
    "$venv/bin/pip" uninstall --quiet --yes stageline 2>/dev/null
    "$venv/bin/pip" install --quiet "${@:2}" "$(echo "$venv"/wheel/*.whl)$1"
}
