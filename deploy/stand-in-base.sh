#!/bin/sh
# Makes a stand-in for debian:bookworm-slim where no image can be pulled. Run it as root:
#
#     deploy/stand-in-base.sh [TAG]
#
# It takes the Debian mirror that this machine's apt uses, and the certificate authorities added to it.
set -eu

tag=${1:-fedmdd-base}
suite=bookworm

fail() {
    echo "Error: $1" >&2
    exit 1
}

[ "$(id -u)" = 0 ] || fail "debootstrap needs root. Run this with sudo."
command -v debootstrap >/dev/null || fail "debootstrap is missing. Install it with apt-get."
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
[ -n "$mirror" ] || fail "apt knows no Debian mirror. Run apt-get update, on a Debian machine."

root=$(mktemp -d)
# debootstrap mounts /proc and /sys in there while it works.
trap 'rm -rf --one-file-system "$root"' EXIT
trap 'exit 1' INT TERM
chmod 755 "$root"

debootstrap --variant=minbase "$suite" "$root" "$mirror"
if [ -d /usr/local/share/ca-certificates ]; then
    cp -RL /usr/local/share/ca-certificates "$root/usr/local/share/"
fi
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/doc/* \
    "$root"/usr/share/locale/*
tar -C "$root" -c . | docker import - "$tag"
