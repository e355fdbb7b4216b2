use custos_audit_log::program;

const STORE: &str = "/nix/store/0123456789abcdfghijklmnpqrsvwxyz";

#[test]
fn a_program_has_one_name_in_every_distribution_and_through_an_upgrade() {
    let sshd = [
        "/usr/sbin/sshd",
        "/usr/bin/sshd",
        "/usr/local/sbin/sshd",
        "/usr/lib/openssh/sshd-session",
        "/usr/libexec/openssh/sshd-session",
        "/usr/libexec/ssh/sshd-auth",
        "/usr/libexec/sshd-session",
        "/usr/lib/ssh/sshd-session",
        "/usr/lib64/misc/sshd-session",
        "/usr/sbin/sshd (deleted)",
        "/usr/sbin/sshd;58d163cf (deleted)",
        "/usr/sbin/sshd.dpkg-new (deleted)",
        "/usr/sbin/sshd.#prelink#.Xa1b2c (deleted)",
        &format!("{STORE}-openssh-9.9p1/libexec/sshd-session"),
    ];
    let sudo = [
        "/bin/sudo",
        "/usr/bin/sudo-rs",
        "/usr/bin/sudo.ws",
        "/usr/lib/cargo/bin/sudo",
        "/run/wrappers/wrappers.Ab12/sudo",
        &format!("{STORE}-sudo-rs-0.2.3/bin/.sudo-wrapped"),
    ];
    for (name, paths) in [("sshd", &sshd[..]), ("sudo", &sudo), ("systemd", &["/lib/systemd/systemd-executor"])] {
        paths.iter().for_each(|path| assert_eq!(program(path.as_bytes()), Some(name), "{path}"));
    }
}

#[test]
fn a_look_alike_is_no_program_of_the_system() {
    for path in [
        "sudo",
        "/sudo",
        "/tmp/sudo",
        "/tmp/sudo (deleted)",
        "/tmp/usr/bin/sudo",
        "/usr/tmp/sudo",
        "/usr/bin/../../tmp/sudo",
        "/usr/lib/../../tmp/sudo",
        "/usr/libexec-x/sshd",
        "/var/lib/ssh/sshd-session",
        "/home/a/.cargo/bin/sudo",
        "/memfd:/usr/bin/sudo (deleted)",
        "/run/wrappers/wrappers.x/../../../tmp/sudo",
        "/nix/store/x-sudo-1.9/bin/sudo",
        &format!("/tmp{STORE}-sudo-1.9/bin/sudo"),
        &format!("{STORE}-exploit-1.0/bin/sudo"),
    ] {
        assert_eq!(program(path.as_bytes()), None, "{path}");
    }
}
