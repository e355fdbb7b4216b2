use std::collections::HashMap;

use custos_audit_log::Record;
use custos_audit_log::event::Event;
use custos_audit_log::processes::{Change, Changes, Tracker};

const EXEC: &str = "syscall=59 success=yes";
const OPEN: &str = "syscall=2 success=yes";

#[derive(Default)]
struct Host {
    tracker: Tracker,
    changes: Changes,
    serial: u32,
    millis: u64,
    /// Each run's program and parent.
    runs: HashMap<i64, (String, Option<i64>)>,
}

impl Host {
    /// Gives the programs of the event's run and of its ancestors.
    fn call(&mut self, call: &str, ppid: u32, pid: u32, session: u32, exe: &str) -> String {
        self.serial = self.serial.wrapping_add(1);
        self.millis += 1;
        let line = format!(
            "type=SYSCALL msg=audit({}.{:03}:{}): arch=c000003e {call} ppid={ppid} pid={pid} ses={session} exe=\"{exe}\"",
            self.millis / 1000,
            self.millis % 1000,
            self.serial
        );
        let (record, mut event) = (Record::parse(line.as_bytes()).unwrap(), Event::default());
        event.add(0, &record);
        let id = self.tracker.take(record.kind, record.stamp, &event, &mut self.changes);
        for change in self.changes.list.drain(..) {
            if let Change::Run(run) = change {
                let parent = run.parent.or(self.runs.get(&run.id).and_then(|known| known.1));
                self.runs.insert(run.id, (run.exe.as_deref().unwrap_or("?").into(), parent));
            }
        }
        Vec::from_iter(std::iter::successors(id, |id| self.runs[id].1).map(|id| self.runs[&id].0.as_str())).join(" < ")
    }

    fn fork(&mut self, ppid: u32, pid: u32, exe: &str, child: u32) {
        self.call(&format!("syscall=56 success=yes exit={child}"), ppid, pid, 1, exe);
    }
}

#[test]
fn an_exec_goes_on_in_its_process_unless_something_shows_another() {
    let mut host = Host::default();
    host.call(EXEC, 0, 10, 1, "bash");
    host.call(EXEC, 10, 500, 1, "env");
    assert_eq!(host.call(EXEC, 10, 500, 1, "ls"), "ls < env < bash");
    // Another parent, another session, an exit, and a fork each show that the id was used again.
    assert_eq!(host.call(EXEC, 11, 500, 1, "id"), "id < ?");
    assert_eq!(host.call(EXEC, 11, 500, 2, "who"), "who < ?");
    host.call(EXEC, 10, 501, 1, "cat");
    host.call("syscall=231", 10, 501, 1, "cat");
    assert_eq!(host.call(EXEC, 10, 501, 1, "cp"), "cp < bash");
    host.fork(0, 10, "bash", 501);
    assert_eq!(host.call(EXEC, 10, 501, 1, "mv"), "mv < bash");
}

#[test]
fn ids_that_have_come_round_are_new_processes_though_only_execs_are_recorded() {
    let mut host = Host::default();
    host.call(EXEC, 0, 10, 1, "bash");
    for _round in 0..3 {
        (301..800).for_each(|pid| assert_eq!(host.call(EXEC, 10, pid, 1, "true"), "true < bash"));
    }
    assert_eq!(host.call(EXEC, 0, 10, 1, "zsh"), "zsh < bash");
}

#[test]
fn an_orphan_keeps_its_ancestors_and_a_silent_subshell_is_among_them() {
    let mut host = Host::default();
    host.call(EXEC, 0, 10, 1, "bash");
    host.fork(0, 10, "bash", 20);
    assert_eq!(host.call(EXEC, 20, 21, 1, "nohup"), "nohup < bash < bash");
    assert_eq!(host.call(EXEC, 1, 21, 1, "miner"), "miner < nohup < bash < bash");
    host.fork(0, 10, "bash", 22);
    assert_eq!(host.call(EXEC, 1, 22, 1, "early"), "early < bash");
}

#[test]
fn what_a_shell_opens_for_a_program_is_that_program_s_doing() {
    let mut host = Host::default();
    host.call(EXEC, 0, 10, 1, "bash");
    host.fork(0, 10, "bash", 20);
    assert_eq!(host.call(OPEN, 10, 20, 1, "bash"), "bash < bash");
    assert_eq!(host.call(EXEC, 10, 20, 1, "curl"), "curl < bash");
}

#[test]
fn a_fork_in_a_container_does_not_end_the_host_process_with_that_id() {
    let mut host = Host::default();
    host.call(EXEC, 0, 7, 5, "daemon");
    host.fork(0, 900, "worker", 7);
    assert_eq!(host.call(OPEN, 0, 7, 5, "daemon"), "daemon");
}

#[test]
fn a_boot_ends_every_process_and_a_wrapped_serial_does_not() {
    let mut host = Host { serial: u32::MAX - 1, ..Host::default() };
    host.call(EXEC, 0, 10, 1, "bash");
    host.millis += 60_000;
    assert_eq!(host.call(EXEC, 10, 11, 1, "ls"), "ls < bash");
    host.serial = 50;
    host.call(OPEN, 0, 10, 1, "bash");
    (host.serial, host.millis) = (0, host.millis + 60_000);
    assert_eq!(host.call(EXEC, 10, 11, 1, "id"), "id < ?");
    assert_eq!(host.tracker.boot, 1);
}

#[test]
fn two_swapped_serials_are_no_boot() {
    let mut host = Host { serial: 5100, ..Host::default() };
    host.call(EXEC, 0, 10, 1, "bash");
    (host.serial, host.millis) = (5099, 3000);
    assert_eq!(host.call(EXEC, 10, 11, 1, "ls"), "ls < bash");
}

#[test]
fn a_thread_s_id_does_not_make_a_later_process_its_owner_s_child() {
    let mut host = Host::default();
    host.call(EXEC, 0, 310, 1, "make");
    host.fork(0, 300, "java", 7000);
    assert_eq!(host.call(EXEC, 310, 7000, 1, "cc"), "cc < make");
    host.fork(0, 300, "java", 7001);
    host.millis += 86_400_000;
    assert_eq!(host.call(EXEC, 1, 7001, 1, "job"), "job < ?");
}
