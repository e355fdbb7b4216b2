#!/bin/sh
# Builds the library.
# usage: [CC=compiler] build.sh OUTPUT
set -eu
# shellcheck disable=SC2086 # As in make, CC may have arguments.
exec ${CC:-cc} -shared -fPIC -O2 -s -Wall -Wextra -Wconversion -Wshadow -fstack-protector-strong \
    -Wl,-z,relro,-z,now,-z,nodelete,-Bsymbolic -o "${1:?usage: build.sh OUTPUT}" "$(dirname "$0")/custos-syslog.c"
