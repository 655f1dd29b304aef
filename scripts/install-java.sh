#!/bin/sh
# Makes sure that Spark has Java 17 or newer. Usage: install-java.sh FOLDER, where a JDK goes if micromamba installs it.
set -eu
folder=$1

is_recent() {
    major=$("$1" -version 2>&1 | sed -n 's/.*version "\([0-9]*\).*/\1/p' | head -n 1)
    [ "${major:-0}" -ge 17 ]
}

for java in "${JAVA_HOME:-/nonexistent}/bin/java" java "$folder/bin/java"; do
    if is_recent "$java"; then exit 0; fi
done

if command -v micromamba >/dev/null; then
    exec micromamba create --yes --quiet --prefix "$PWD/$folder" --channel conda-forge openjdk=17
fi

package=default-jre-headless
if command -v apt-get >/dev/null; then
    [ "$(id -u)" != 0 ] || apt-get update -qq
    for version in 21 17; do
        if apt-cache show "openjdk-$version-jre-headless" >/dev/null 2>&1; then package=openjdk-$version-jre-headless; fi
    done
    [ "$(id -u)" != 0 ] || exec env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$package"
    remedy="sudo apt-get install $package"
elif command -v dnf >/dev/null; then
    remedy="sudo dnf install java-21-openjdk-headless"
elif command -v brew >/dev/null; then
    remedy="brew install --cask temurin@21"
else
    remedy="conda create --prefix $PWD/$folder --channel conda-forge openjdk=17"
fi
echo "Spark needs Java 17 or newer. Install it with this command, then run make again:" >&2
echo "  $remedy" >&2
exit 1
