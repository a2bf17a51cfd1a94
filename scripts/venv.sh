# Sourced by the other scripts. `use_venv EXTRAS` installs this checkout into .venv with the pinned
# versions, again only when something that the install depends on has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${STAGELINE_VENV:-$root/.venv}

use_venv() {
    local stamp=$venv/installed-${1:-base} inputs
    inputs=$(cd "$root" && cat pyproject.toml setup.py constraints.txt stages/kernels/cpu/csrc/* | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ]; then
        echo "Installing Stageline into $venv" >&2
        [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
        # Only llama.cpp's core library is used, and the rest takes minutes to build.
        CMAKE_ARGS="-DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF ${CMAKE_ARGS:-}" \
            "$venv/bin/pip" install --quiet -c "$root/constraints.txt" -e "$root${1:+[$1]}" >&2
        echo "$inputs" > "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
