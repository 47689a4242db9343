#!/bin/sh
# A bundle's `run`: unpacks it once, and gives its arguments to benchmarks/gpu.py. It needs no
# network. What it unpacks and builds stays in TMPDIR, so a later run resumes.
set -eu
python="${PYTHON:-python3}"
archive="$(dirname "$0")/bundle.tar.xz"
"$python" -c 'import sys; sys.version_info[:2] == (3, 12) or sys.exit("error: this needs Python 3.12; name it in PYTHON")'

root="${TMPDIR:-/tmp}/ggplug-gpu-$(id -u)-$(cksum <"$archive" | cut -d ' ' -f 1)"
mkdir -p -m 700 "$root"
[ -O "$root" ] || { echo "error: $root belongs to another user" >&2 && exit 1; }
if [ ! -e "$root/unpacked" ]; then
    "$python" -W ignore -m tarfile --extract "$archive" "$root"
    touch "$root/unpacked"
fi

unset PYTHONDONTWRITEBYTECODE
export PYTHONPATH="$root/site" XDG_CACHE_HOME="$root/cache" GGPLUG_TEST_CACHE="$root/cache"
export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$root/loaders"
exec "$python" "$root/benchmarks/gpu.py" --out gpu-results --work "$root/work" \
    --peer-source "$root/llama.cpp" --vocabularies "$root/llama.cpp/models" \
    --peer-vulkan "$root/llama.cpp-vulkan/bin" "$@"
