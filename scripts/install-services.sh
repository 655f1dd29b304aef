#!/bin/sh
# Installs the programs that the service tests start. Usage: install-services.sh FOLDER
set -eu
folder=$1

if [ ! -x "$folder/bin/minio" ] || [ ! -x "$folder/bin/postgres" ]; then
    if command -v micromamba >/dev/null; then
        if [ -d "$folder/conda-meta" ]; then verb=install; else verb=create; fi
        micromamba "$verb" --yes --quiet --prefix "$PWD/$folder" --channel conda-forge minio-server postgresql
    elif ! command -v minio >/dev/null || ! command -v postgres >/dev/null; then
        echo "The service tests need minio and postgres. Put them on PATH, or install micromamba and run make again." >&2
        exit 1
    fi
fi

if ! command -v chromium >/dev/null; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The service tests need chromium on PATH. On Debian: sudo apt-get install chromium" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
fi
