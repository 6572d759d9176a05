# Sourced after environment.sh: exports SFOD_LAVA_NETX_EXAMPLES, the directory of Intel's NetX networks and recorded
# spikes. They are test data in lava-dl's wheel, which is downloaded on first use.

lava_dl_directory=$environment/share/lava-dl
if [[ ! -d $lava_dl_directory ]]; then
    download_directory=$(mktemp -d "$environment/download.XXXXXX")
    python -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --ignore-requires-python \
        --require-hashes --requirement "$root/lava-wheels.txt" --dest "$download_directory" >&2
    python -m zipfile --extract "$download_directory"/lava_dl-*.whl "$download_directory/unpacked"
    mkdir -p "$environment/share"
    mv "$download_directory/unpacked/tests/lava/lib/dl/netx" "$lava_dl_directory"
    rm -r "$download_directory"
fi
export SFOD_LAVA_NETX_EXAMPLES=$lava_dl_directory
