use custos_sources::Settings;

fn parse(text: &str) -> Result<Settings, String> {
    toml::from_str(text).map_err(|error| error.to_string())
}

#[test]
fn letter_case_spaces_and_doubled_slashes_do_not_matter() {
    let clean = "[web]\nkind = 'file'\npaths = ['/var/log/*.log']\nfrom = 'now'\n[audit]\nkind = 'auditd'\nspool-limit = '2MiB'";
    let typed = "[Web]\nkind = ' File'\npaths = [' /var//log/./*.log ']\nfrom = 'NOW '\n[AUDIT]\nkind = 'AuditD'\nspool-limit = ' 2 mib'";
    let [clean, typed] = [clean, typed].map(|text| parse(text).unwrap());
    assert_eq!((typed.spool_bytes(), &typed.sources), (2 << 20, &clean.sources));
}

#[test]
fn each_mistake_is_named_with_its_cure() {
    let many: String = (0..33).map(|index| format!("[s{index}]\nkind = 'file'\npaths = ['/{index}']\n")).collect();
    for (text, words) in [
        ("[a]\nkind = 'journal'", "write auditd, capture, file, gateway, journald, syslog or vm"),
        ("[a]\npaths = ['/x']", "missing field `kind`"),
        ("[a]\nkind = 'file'\npath = '/x'", "unknown field `path`"),
        ("[a]\nkind = 'file'", "needs `paths`"),
        ("[a]\nkind = 'file'\npaths = ['app.log']", "must be a full path"),
        ("[a]\nkind = 'file'\npaths = ['/var/**/*.log']", "write `*` for each level"),
        ("[a]\nkind = 'file'\npaths = ['/var/[.log']", "not a valid pattern"),
        ("[a]\nkind = 'journald'\nfrom = 'end'", "\"beginning\" or \"now\""),
        ("[a]\nkind = 'auditd'\nfrom = 'now'", "kind auditd has no key `from`"),
        ("[a]\nkind = 'auditd'\nspool-limit = '256'", "a size with a unit"),
        ("[a]\nkind = 'auditd'\nspool-limit = '5kB'", "at least 1MiB"),
        ("[a]\nkind = 'auditd'\n[b]\nkind = 'auditd'", "a and b both read auditd"),
        ("[a]\nkind = 'syslog'", "needs `udp`"),
        ("[a]\nkind = 'syslog'\nudp = 514", "a port in quotes"),
        ("[a]\nkind = 'syslog'\nunix = '/a'\nunix-stream = '/a'", "one socket twice"),
        ("[a]\nkind = 'syslog'\nudp = '514'", "write host:port"),
        ("[a]\nkind = 'syslog'\ntcp = '0.0.0.0:514'\n[b]\nkind = 'syslog'\ntcp = '127.0.0.1:514'", "both read"),
        ("[a]\nkind = 'auditd'\n[A]\nkind = 'journald'", "letter case does not count"),
        ("[custos]\nkind = 'journald'", "the node's own events"),
        ("['a b']\nkind = 'journald'", "not a valid name"),
        (&many, "more than 32 sources"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.contains(words), "{text}: {error}");
    }
}
