# shellcheck shell=bash
# A reboot raises nothing, and the journal comes back whole in a form that systemd imports.

systemctl --quiet is-active custos-node
status_is ".boot == $(cat boot-before) + 1"
test ! -e /var/lib/custos/state/sealing.key
echo last | systemd-cat --identifier=probe
eventually has_sealed journal MESSAGE=last
/lib/systemd/systemd-journal-remote --output=imported.journal sealed.tmp 2>/dev/null

fields() {
    journalctl "$@" --identifier=probe --all --output=export --output-fields=MESSAGE,BLOB,LARGE,_PID |
        grep --text --invert-match '^__CURSOR=s=' | sort
}
fields >journal-original
fields --file=imported.journal >journal-imported
cmp journal-original journal-imported
equal "$(grep --text --count -e '^MESSAGE=[0-9]' -e '^LARGE=' -e '^__CURSOR=forged' journal-imported)" 3403
equal "$(grep --text '^__CURSOR=s=' sealed.tmp | sort | uniq -d)" ""
equal "$(lasting_alerts)" ""
