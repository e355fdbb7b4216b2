use std::io::{ErrorKind, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::net::{UnixDatagram, UnixStream};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::rig::Rig;

/// An address of this test's own.
fn address(test: u8) -> String {
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.{test}.{high}.{}:15514", low.clamp(1, 254))
}

fn listening(key: &str, at: &str) -> Rig {
    let mut rig = Rig::new(&format!("kind = 'syslog'\n{key} = '{at}'"));
    rig.start();
    rig
}

#[test]
fn each_udp_message_is_a_record_or_is_counted() {
    let (mut rig, sender) = (listening("udp", &address(201)), UdpSocket::bind("127.0.0.1:0").unwrap());
    for round in 1..=2 {
        for _ in 0..1000 {
            sender.send_to(&[b'x'; 60_000], address(201)).unwrap();
        }
        let dropped = |rig: &Rig| rig.losses().iter().map(|(_, records)| records.unwrap() as usize).sum::<usize>();
        rig.read_until(|rig| rig.sealed.records.len() + dropped(rig) == round * 1000);
        assert_eq!(rig.losses().iter().map(|(cause, _)| *cause).collect::<Vec<_>>(), vec!["socket-full"; round]);
    }
    assert_eq!((rig.sealed.records[0].len(), rig.sealed.origins[0].as_str()), (60_001, "127.0.0.1"));
}

#[test]
fn a_stale_socket_is_replaced_and_closing_takes_what_waits() {
    let mut rig = Rig::new("kind = 'syslog'\nunix = 'DIR/log'");
    // A socket that is bound and dropped could live on in a process that another test is starting.
    mknodat(CWD, rig.path("log"), FileType::Socket, Mode::RUSR | Mode::WUSR, 0).unwrap();
    rig.start();
    for message in [&b"<13>two\nlines"[..], b"", b"<13>ended\n", b"<13>nul\0"] {
        UnixDatagram::unbound().unwrap().send_to(message, rig.path("log")).unwrap();
    }
    rig.stop();
    assert_eq!(rig.sealed.records, [&b"<13>two\nlines\n"[..], b"<13>ended\n", b"<13>nul\n"]);
    assert!(rig.losses().is_empty() && !rig.path("log").exists());
}

#[test]
fn a_stream_that_is_not_read_holds_its_sender_back_and_a_stalled_one_holds_up_no_other() {
    let mut rig = listening("unix-stream", "DIR/log");
    let [mut stalled, mut flood] = [(); 2].map(|()| UnixStream::connect(rig.path("log")).unwrap());
    stalled.write_all(b"99 <13>never finished").unwrap();
    flood.set_nonblocking(true).unwrap();
    let sent = std::iter::repeat_with(|| flood.write(b"<13>flood\n")).take_while(Result::is_ok).count();
    assert_eq!(flood.write(b"x").unwrap_err().kind(), ErrorKind::WouldBlock);
    rig.read();
    assert_eq!(rig.text(), "<13>flood\n".repeat(sent));
    rig.read_until(|rig| rig.sealed.records.len() > sent);
    rig.stop();
    assert!(rig.text().ends_with("\n99 <13>never finished\n"));
}

#[test]
fn connections_past_the_limit_are_refused_and_named() {
    custos_host::os::process::allow_many_files();
    let (mut rig, mut senders) = (listening("tcp", &address(202)), Vec::new());
    for _ in 0..1025 {
        senders.push(TcpStream::connect(address(202)).unwrap());
        senders.last().unwrap().write_all(b"<13>hello\n").unwrap();
        rig.step();
    }
    rig.read_until(|rig| rig.sealed.records.len() == 1024 && !rig.losses().is_empty());
    assert_eq!(rig.losses(), [("too-many-connections", None)]);
}

#[test]
fn a_false_count_costs_no_byte_and_a_true_one_needs_no_next_message() {
    let sent = include_str!("../../../dev/e2e/cases/false-count.tcp");
    let mut rig = listening("tcp", &address(203));
    let mut sender = TcpStream::connect(address(203)).unwrap();
    sender.write_all(sent.as_bytes()).unwrap();
    rig.read_until(|rig| rig.sealed.records.len() == 5);
    assert_eq!(rig.sealed.records, sent.split_inclusive('\n').map(str::as_bytes).collect::<Vec<_>>());
    sender.write_all(b"13 <14>two\nlines").unwrap();
    rig.read_until(|rig| rig.sealed.records.len() == 6);
    assert_eq!(rig.sealed.records[5], b"<14>two\nlines\n");
}
