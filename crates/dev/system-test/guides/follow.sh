#!/bin/bash
# Runs each command of a guide on the host that its prompt names, where `node` stands for all nodes.
# Each line of output that the guide shows has to come in that order, but for its numbers, and `…` stands for any text.
# A count of 0, as in "0 faults", has to be 0.
# A command with no output in the guide only has to succeed.
# usage: follow.sh GUIDE NODE...
set -euo pipefail
guide=$1
nodes=("${@:2}")
# These change nothing, and a reader would repeat them until the fleet has caught up.
only_looks='^(custos-(admin|node) (report|alerts|status|doctor)|custos-reconstruct (fetch|archive .*--verify)|grep|tail|ls)'
patience=180

# The number in a host's name stays.
without_numbers() {
    sed -E 's/[0-9a-f]{16,}/9/g; s/([a-z]-)([0-9])\b/\1<\2>/g; s/(^| )0 /\1ZERO /g; s/(^|[^<0-9])[0-9][0-9,.]*/\19/g
        s/(9|ZERO) ([a-z]+)s\b/\1 \2/g; s/[[:space:]]+/ /g; s/^ //; s/ $//'
}

# Takes the lines that the guide shows, and those that came. Other lines may stand between them.
shows() {
    local line came found
    came=$(without_numbers <<<"$2")
    while IFS= read -r line; do
        line=$(without_numbers <<<"$line" | sed -E 's/[][\\.*^$+?(){}|]/\\&/g; s/ ?… ?/.*/g; s/9/(9|ZERO)/g')
        found=$(grep --line-number --max-count=1 --extended-regexp --line-regexp -e "$line" <<<"$came") || { lacking=$line && return 1; }
        came=$(sed "1,${found%%:*}d" <<<"$came")
    done < <(grep --invert-match --line-regexp -e '' -e '…' <<<"$1")
}

# Takes the exit status too. 1 says that something needs attention, which a guide may well show.
is_as_shown() {
    if [ -z "$2" ]; then (($1 == 0)); else (($1 <= 1)) && shows "$2" "$3"; fi
}

# Takes the host, the command and the lines that the guide shows.
run() {
    local output status lacking='' deadline=$((SECONDS + patience))
    while true; do
        status=0
        output=$(ssh -n "$1" -- "export LANG=C.UTF-8 DEBIAN_FRONTEND=noninteractive; $2" 2>&1) || status=$?
        if is_as_shown "$status" "$3" "$output"; then
            printf '%s# %s\n%s\n' "$1" "$2" "$output" >>/out/transcript
            return
        fi
        if ! [[ $2 =~ $only_looks ]] || ((SECONDS > deadline)); then
            break
        fi
        sleep 2
    done
    printf 'FAILED with status %s, %s# %s\n%s\nLacking: %s\n' "$status" "$1" "$2" "$output" "$lacking"
    return 1
}

host='' command='' shown=''
run_pending() {
    local node job jobs=()
    if [ "$host" = node ]; then
        for node in "${nodes[@]}"; do
            run "$node" "$command" "${shown//"${nodes[0]}"/$node}" &
            jobs+=($!)
        done
        for job in "${jobs[@]}"; do
            wait "$job"
        done
    elif [ -n "$host" ]; then
        run "$host" "$command" "$shown"
    fi
    host='' shown=''
}

# shellcheck disable=SC2016
while IFS= read -r line; do
    if [[ $line =~ ^([a-z][a-z0-9-]*)#\ (.*) ]]; then
        next=("${BASH_REMATCH[@]}")
        run_pending
        host=${next[1]} command=${next[2]}
    elif [[ $command == *\\ ]]; then
        command+=$'\n'$line
    elif [[ $line != '```'* ]]; then
        shown+=$line$'\n'
    fi
done < <(sed -n '/^```console$/,/^```$/p' "$guide")
[ -n "$host" ] || { echo "$guide has no command" && exit 1; }
run_pending
