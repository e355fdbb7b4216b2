//! The one parser of Linux audit records. It works on bytes, and has no I/O.
//!
//! [`Record::parse`] reads a line of auditd's as far as its node, type and stamp. [`Record::find`] also takes a record
//! out of a line of syslog, of the kernel's log or of the journal. [`Record::fields`] then reads the rest. None of them
//! copies the record, and only a value in hex is allocated when it is asked for.
//!
//! [`event`], [`paths`], [`processes`] and [`logins`] say what the records mean together.

pub mod calls;
mod carriers;
pub mod event;
mod field;
mod fields;
pub mod journal;
pub mod logins;
pub mod paths;
pub mod processes;
mod programs;
mod record;
mod sockets;
mod system_call;
pub mod types;

pub use carriers::{Carrier, RECORD_MARKS, looks_like_audit};
pub use field::{Argument, Field};
pub use programs::program;
pub use record::{Record, Stamp};
pub use sockets::Socket;
pub use system_call::{Glance, Process, SystemCall};

/// What comes before the first `mark`, and what comes after it.
fn split_at_byte(bytes: &[u8], mark: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(mark, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

/// Takes a decimal number off the front of `rest`. It has at most 19 digits, and so cannot overflow.
#[inline]
fn take_number(rest: &mut &[u8]) -> Option<u64> {
    let length_before = rest.len();
    let mut number = 0u64;
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        number = number.wrapping_mul(10).wrapping_add((digit - b'0').into());
        *rest = after;
    }
    (1..=19).contains(&(length_before - rest.len())).then_some(number)
}
