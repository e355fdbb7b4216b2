//! Made-up logs in which a connection and a login only seem to belong together.

use super::{Capture, logins};

const SECOND: u64 = 1_798_500_000;

/// One host's audit log.
#[derive(Default)]
pub(super) struct Log(String, u32);

impl Log {
    fn event(&mut self, millis: u64, records: &[&str]) {
        self.1 += 1;
        for record in records {
            let stamp = format!(" msg=audit({}.{:03}:{}): ", SECOND + millis / 1000, millis % 1000, self.1);
            self.0 += &format!("type={}\n", record.replacen(' ', &stamp, 1));
        }
    }

    pub(super) fn run(mut self, millis: u64, [ppid, pid, session]: [u32; 3], exe: &str, words: &[&str]) -> Self {
        let hex = |word: &str| String::from_iter(word.bytes().map(|byte| format!("{byte:02X}")));
        let arguments =
            String::from_iter(words.iter().enumerate().map(|(place, word)| format!(" a{place}={}", hex(word))));
        let call = format!(
            "SYSCALL arch=c000003e syscall=59 success=yes ppid={ppid} pid={pid} uid=0 ses={session} exe={}",
            hex(exe)
        );
        self.event(millis, &[&call, &format!("EXECVE argc={}{arguments}", words.len())]);
        self
    }

    /// To n2, from a session of its own.
    pub(super) fn dial(self, millis: u64, pid: u32, words: &[&str]) -> Self {
        self.run(millis, [pid - 1, pid, pid], "/usr/bin/ssh", words).connect(millis, pid)
    }

    /// `nametype` says what it does to the file.
    fn touch(mut self, millis: u64, pid: u32, exe: &str, path: &str, nametype: &str) -> Self {
        let call = format!(
            "SYSCALL arch=c000003e syscall={} success=yes ppid=1 pid={pid} ses={pid} exe=\"{exe}\"",
            if nametype == "NORMAL" { 59 } else { 83 }
        );
        self.event(millis, &[&call, &format!("PATH item=0 name=\"{path}\" nametype={nametype}")]);
        self
    }

    fn connect(mut self, millis: u64, pid: u32) -> Self {
        let call = format!(
            "SYSCALL arch=c000003e syscall=42 success=yes ppid={} pid={pid} ses={pid} exe=\"/usr/bin/ssh\"",
            pid - 1
        );
        self.event(millis, &[&call, "SOCKADDR saddr=020000160A00000C0000000000000000"]);
        self
    }

    /// The last record is that of a shell which is given `command`.
    pub(super) fn admit(self, millis: u64, pid: u32, user: &str, address: &str, command: &str) -> Self {
        let mut log = self.run(millis, [2, pid, u32::MAX], "/usr/sbin/sshd", &["sshd"]);
        log.event(millis, &[&format!("LOGIN pid={pid} uid=0 ses={pid} res=1")]);
        let words = format!(
            "op=PAM:session_open acct=\"{user}\" exe=\"/usr/sbin/sshd\" addr={address} terminal=ssh res=success"
        );
        log.event(millis + 1, &[&format!("USER_START pid={pid} uid=0 auid=0 ses={pid} msg='{words}'")]);
        log.run(millis + 2, [pid, pid + 1, pid], "/usr/bin/bash", &["bash", "-c", command])
    }
}

pub(super) fn two_hosts(caller: Log, called: Log) -> Capture {
    Capture::of([vec![("audit", caller.0)], vec![("audit", called.0)], vec![("other", "nothing\n".into())]])
}

#[test]
fn a_login_is_joined_only_to_a_connection_that_alone_fits() {
    let (ssh, minute, from) = (["ssh", "n2"], |number: u64| number * 600_000, "10.0.0.11");
    let caller = Log::default()
        .dial(minute(1), 110, &ssh)
        .dial(minute(1) + 20, 120, &ssh)
        .dial(minute(2), 210, &["ssh", "bob@n2"])
        .dial(minute(2) + 20, 220, &["ssh", "-l", "eve", "n2"])
        .dial(minute(3), 310, &["ssh", "n2", "ls", "a"])
        .dial(minute(3) + 20, 320, &["ssh", "n2", "ls b"])
        .dial(minute(4), 410, &ssh)
        .dial(minute(4) + 500, 420, &ssh)
        .dial(minute(5), 510, &ssh)
        .dial(minute(6), 610, &ssh)
        .dial(minute(7), 710, &ssh)
        .dial(minute(8), 810, &ssh)
        .connect(minute(9), 810);
    // This clock is 0.9 s ahead.
    let called = Log::default()
        .admit(minute(1) + 900, 110, "eve", from, "")
        .admit(minute(1) + 920, 120, "eve", from, "")
        .admit(minute(2) + 900, 220, "eve", from, "")
        .admit(minute(2) + 920, 210, "bob", from, "")
        .admit(minute(3) + 900, 320, "eve", from, "ls b")
        .admit(minute(3) + 920, 310, "eve", from, "ls a")
        .admit(minute(4) + 900, 410, "eve", from, "")
        .admit(minute(4) + 1400, 420, "eve", from, "")
        .admit(minute(5) + 900, 520, "eve", "203.0.113.7", "")
        .admit(minute(6) + 900, 610, "eve", from, "")
        .admit(minute(6) + 950, 620, "eve", from, "")
        .admit(minute(7) + 9000, 710, "eve", from, "")
        .admit(minute(8) + 900, 810, "eve", from, "");
    let capture = two_hosts(caller, called);
    let shell = |login: u32| {
        capture.rows(&format!("SELECT number FROM processes WHERE node = 'n2' AND pid = {login} + 1"))[0]["number"]
            .clone()
    };
    let caller_of = |login: u32, flags: &str| {
        let trace = capture.trace(&format!("--node n2 --record {} {flags}", shell(login)));
        assert_eq!(logins(&trace).len(), 1);
        let client = super::steps(&trace, "process")
            .find(|step| step["exe"] == "/usr/bin/ssh")
            .map(|step| step["pid"].to_string());
        client.unwrap_or_else(|| trace["open_ends"].to_string())
    };
    for login in [210, 220, 310, 320, 410, 420, 810] {
        assert_eq!(caller_of(login, ""), login.to_string());
    }
    for (login, words) in
        [(110, "cannot be told"), (520, "no host that the case knows"), (620, "cannot be told"), (710, "--clock-skew")]
    {
        assert!(caller_of(login, "").contains(words), "{login}: {}", caller_of(login, ""));
    }
    assert_eq!(caller_of(710, "--clock-skew 10s"), "710");
    let forward = |client: u32| {
        let record =
            &capture.rows(&format!("SELECT number FROM processes WHERE node = 'n1' AND pid = {client}"))[0]["number"];
        logins(&capture.trace(&format!("--node n1 --record {record}")))
    };
    assert_eq!(forward(210), ["n2 bob 10.0.0.11"]);
    assert!([110, 510, 610].iter().all(|client| forward(*client).is_empty()));
}

#[test]
fn one_coincidence_does_not_tie_an_unknown_address_to_a_host() {
    let called = Log::default().admit(500, 110, "root", "203.0.113.7", "");
    let capture = Capture { addresses: "", ..two_hosts(Log::default().dial(0, 110, &["ssh", "n2"]), called) };
    assert!(super::steps(&capture.trace("--node n2"), "connection").next().is_none());
}

#[test]
fn a_file_leads_to_its_writer_unless_it_was_deleted_since_or_came_in_a_package() {
    let log = Log::default()
        .touch(0, 10, "/usr/bin/dpkg", "/usr/bin/a", "CREATE")
        .touch(1, 20, "/usr/bin/cp", "/b", "CREATE")
        .touch(2, 20, "/usr/bin/cp", "/b", "DELETE")
        .touch(3, 30, "/usr/bin/cp", "/c", "CREATE")
        .touch(4, 40, "/usr/bin/a", "/usr/bin/a", "NORMAL")
        .touch(5, 50, "/b", "/b", "NORMAL")
        .touch(6, 60, "/c", "/c", "NORMAL");
    let capture = two_hosts(log, Log::default().dial(0, 110, &["ssh"]));
    let reached = |record: u32| {
        let trace = capture.trace(&format!("--node n1 --record {record}"));
        (
            Vec::from_iter(
                super::steps(&trace, "process").filter_map(|step| step["pid"].as_u64()).filter(|pid| *pid > 1),
            ),
            trace,
        )
    };
    assert_eq!([1, 3, 7].map(|record| reached(record).0), [vec![10], vec![20], vec![30, 60]]);
    assert_eq!([9, 11, 13].map(|record| reached(record).0), [vec![40], vec![50], vec![30, 60]]);
    assert!(reached(9).1["open_ends"].to_string().contains("A package manager installed /usr/bin/a"));
}
