#!/bin/sh
# Installs the programs that the service tests start. Usage: install-services.sh FOLDER
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)
PATH=$folder/bin:$PATH

# Each is a program and the conda-forge package that has it. The tests also look on PATH.
programs='' packages=''
for each in minio:minio-server postgres:postgresql etcd:etcd kube-apiserver:kubernetes-server \
    docker-compose:docker-compose npm:nodejs; do
    if ! command -v "${each%:*}" >/dev/null; then
        programs="$programs ${each%:*}" packages="$packages ${each#*:}"
    fi
done

if [ -n "$packages" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "The service tests need these on PATH:$programs. Install them, or micromamba, and run make again." >&2
        exit 1
    fi
    mkdir -p "$folder/conda-meta" # `create` would refuse a folder that holds anything, or empty it
    micromamba install --yes --quiet --prefix "$folder" --channel conda-forge $packages
fi

if ! command -v asl-validator >/dev/null; then
    npm install --global --prefix "$folder" --silent --no-audit --no-fund --ignore-scripts asl-validator@4
fi

if ! command -v chromium >/dev/null; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The service tests need chromium on PATH. On Debian: sudo apt-get install chromium" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
fi
