#!/bin/sh
# Builds the library.
# usage: [CC=compiler] build.sh OUTPUT
set -eu
exec "${CC:-cc}" -shared -fPIC -O2 -s -Wall -Wextra -Wconversion -Wshadow -fstack-protector-strong \
    -Wl,-z,relro,-z,now,-z,nodelete,-Bsymbolic-functions -o "${1:?usage: build.sh OUTPUT}" "$(dirname "$0")/custos-syslog.c"
