# shellcheck shell=bash
# A reboot raises nothing, and the journal comes back whole in a form that systemd imports.

systemctl --quiet is-active custos-node
status_is ".boot == $(cat boot-before) + 1"
test ! -e /var/lib/custos/state/sealing.key
echo the-last-entry | systemd-cat --identifier=probe
eventually has_sealed journal MESSAGE=the-last-entry
fetch journal sealed.tmp
/lib/systemd/systemd-journal-remote --output=imported.journal sealed.tmp 2>/dev/null

fields() {
    journalctl "$@" --identifier=probe --all --output=export --output-fields=MESSAGE,BLOB,LARGE,_PID |
        grep --text --invert-match '^__CURSOR=s=' | sort
}
fields >journal-original
fields --file='imported*.journal' >journal-imported
diff --text journal-original journal-imported | cut -c 1-200 | head -n 20
equal "$(grep --text --count -e '^MESSAGE=[0-9]' -e '^LARGE=' -e '^__CURSOR=forged' journal-imported)" 3403
equal "$(grep --text '^__CURSOR=s=' sealed.tmp | sort | uniq -d)" ""
# A false alert about the sources would come within 30 s of the node's start.
eventually sh -c "[ \$(ps -o etimes= -p $(node_pid)) -ge 45 ]"
equal "$(lasting_alerts)" ""
