use custos_audit_log::logins::Login;

fn told(program: &str, message: &str) -> Option<String> {
    let Login { success, user, address, port, .. } = Login::in_message(program, message)?;
    Some(format!("{success} {} {} {}", user?, address.unwrap_or_default(), port.unwrap_or(0)))
}

#[test]
fn a_stranger_cannot_choose_the_address_of_a_login() {
    let failed = "Failed password for invalid user x from 10.0.0.1 port 1 ssh2 from 192.0.2.9 port 50 ssh2";
    assert_eq!(told("sshd", failed).unwrap(), "false x from 10.0.0.1 port 1 ssh2 192.0.2.9 50");
    let accepted =
        "Accepted publickey for a from ::ffff:192.0.2.9 port 50 ssh2: CERT ID b from 10.0.0.1 port 1 ssh2\r\n";
    assert_eq!(told("sshd-session", accepted).unwrap(), "true a 192.0.2.9 50");
    assert_eq!(told("sshd", "Invalid user Accepted password for root from 10.0.0.1 port 1 ssh2"), None);
    assert_eq!(told("nginx", "Accepted password for root from 10.0.0.1 port 1 ssh2"), None);
    let console = "pam_unix(login:session): session opened for user root(uid=0) by LOGIN(uid=0)";
    assert_eq!(told("login", console).unwrap(), "true root  0");
}
