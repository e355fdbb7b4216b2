//! The node's end of `custos-capture`, with the test in the helper's place. `cargo xtask capture-test` has the real one.

use std::io::Read;

use custos_sources::capture::wire::{FromHelper, Place, ToHelper, pack, unpack};
use custos_testkit::TIME;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::rig::Rig;

const FIRST: Place = Place { buffer: 7, offset: 0, dropped: 0, gaps: 0 };

struct Helper(Socket);

fn listening() -> (Rig, Socket) {
    let (rig, listener) =
        (Rig::new("kind = 'capture'\nsocket = 'DIR/s'"), Socket::new(Domain::UNIX, Type::SEQPACKET, None).unwrap());
    listener.bind(&SockAddr::unix(rig.path("s")).unwrap()).and_then(|()| listener.listen(1)).unwrap();
    (rig, listener)
}

impl Helper {
    fn meet(rig: &mut Rig, listener: &Socket, expected: Option<Place>, from: Place) -> Self {
        rig.read();
        let helper = Self(listener.accept().unwrap().0);
        helper.0.set_nonblocking(true).unwrap();
        assert_eq!(helper.heard(), Some(ToHelper::Hello(expected)));
        helper.say(rig, &FromHelper::Welcome(from));
        helper
    }

    fn say(&self, rig: &mut Rig, message: &FromHelper<'_>) {
        self.0.send(&pack(message)).unwrap();
        rig.read();
    }

    fn record(&self, rig: &mut Rig, offset: u64, lines: &[u8]) {
        self.say(rig, &FromHelper::Records { place: Place { offset, ..FIRST }, time: TIME, lines });
    }

    fn heard(&self) -> Option<ToHelper> {
        let mut packet = [0; 256];
        (&self.0).read(&mut packet).ok().map(|size| unpack(&packet[..size]).unwrap())
    }
}

fn losses(rig: &Rig) -> Vec<(&str, Option<u64>)> {
    rig.sealed.losses.iter().map(|loss| (loss.cause, loss.records)).collect()
}

#[test]
fn only_what_is_committed_is_freed_and_a_crash_asks_for_the_rest_again() {
    let (mut rig, listener) = listening();
    let helper = Helper::meet(&mut rig, &listener, None, FIRST);
    helper.record(&mut rig, 200, b"one\ntwo\n");
    assert_eq!(helper.heard(), None);
    rig.commit();
    helper.record(&mut rig, 400, b"three\n");
    helper.say(&mut rig, &FromHelper::Pulse { place: Place { offset: 400, dropped: 5, ..FIRST }, trouble: None });
    let committed = Place { offset: 200, ..FIRST };
    assert_eq!(std::iter::from_fn(|| helper.heard()).last(), Some(ToHelper::Committed(committed)));

    rig.crash();
    let helper = Helper::meet(&mut rig, &listener, Some(committed), committed);
    helper.record(&mut rig, 400, b"three\n");
    for dropped in [5, 5, 8] {
        helper.say(&mut rig, &FromHelper::Pulse { place: Place { offset: 400, dropped, ..FIRST }, trouble: None });
    }
    assert_eq!(rig.sealed.records.concat(), b"one\ntwo\nthree\n");
    assert_eq!(losses(&rig), [("capture-full", Some(5)), ("capture-full", Some(3))]);
}

#[test]
fn a_helper_that_goes_without_a_word_is_sealed_as_gone_and_another_buffer_is_a_gap() {
    for says_goodbye in [true, false] {
        let (mut rig, listener) = listening();
        let helper = Helper::meet(&mut rig, &listener, None, FIRST);
        // It leaves this unread, which makes the kernel report a reset before the last record.
        rig.commit();
        rig.read();
        let last = FromHelper::Records { place: FIRST, time: TIME, lines: b"last\n" };
        for message in [Some(last), says_goodbye.then_some(FromHelper::Goodbye)].iter().flatten() {
            helper.0.send(&pack(message)).unwrap();
        }
        drop(helper);
        rig.read_until(|rig| rig.trouble().is_some_and(|it| it.contains("hung up")));
        let kinds = Vec::from_iter(rig.sealed.records.iter().map(|it| it.split(|byte| *byte == b' ').next().unwrap()));
        assert_eq!(kinds, [&b"last\n"[..], b"type=DAEMON_ABORT"][..2 - usize::from(says_goodbye)]);

        let _helper = Helper::meet(&mut rig, &listener, Some(FIRST), Place { buffer: 8, ..FIRST });
        assert_eq!((losses(&rig), rig.reader.as_ref().unwrap().trouble()), (vec![("capture-detached", None)], None));
    }
}
