//! Output: data on stdout, everything else on stderr, and nothing that a terminal would act on.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use custos_evidence::Timestamp;

pub use super::escaping::{harmless, one_line};

pub const EXIT_STATUS_HELP: &str = "Exit status: 0 all is well, 1 a finding, 2 could not do the job.";

/// How a command that did its job ended. One that could not do its job gives an error, and exit status 2.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    AllIsWell,
    Finding,
}

impl Outcome {
    pub fn finding_if(found: bool) -> Self {
        if found { Self::Finding } else { Self::AllIsWell }
    }
}

/// Runs a command, and turns its result into the exit status.
pub fn run(program: &str, command: impl FnOnce() -> Result<Outcome>) -> ExitCode {
    crate::cli::logging::start(tracing::level_filters::LevelFilter::INFO);
    // A daemon with one dead thread would look alive and do nothing.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(2);
    }));
    match command() {
        Ok(Outcome::AllIsWell) => ExitCode::SUCCESS,
        Ok(Outcome::Finding) => ExitCode::from(1),
        Err(error) => {
            let is_closed_pipe = error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe);
            if !is_closed_pipe {
                note(format_args!("{program}: {error:#}"));
            }
            ExitCode::from(2)
        }
    }
}

/// Prints a line of data. A reader that has gone away, such as `head`, is no error.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout().lock(), "{}", harmless(&text.to_string())) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot write to standard output"),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

pub fn note(text: impl Display) {
    let _ = io::stderr().lock().write_all(format!("{}\n", harmless(&text.to_string())).as_bytes());
}

/// Aligns rows under their headings. The last column may be as long as it likes.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = std::iter::once(headings.map(String::from)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| if column + 1 < N { width(column) } else { 0 });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// RFC 3339 in UTC, to the second.
pub fn time(time: Timestamp) -> String {
    // The formatter fails past the year 9999, which a hostile clock can claim.
    const LAST_SECOND: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs((time.0 / 1_000_000).min(LAST_SECOND)))
        .to_string()
}

pub fn duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// In its largest unit that gives two or more.
pub fn rounded(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// "1 block", "12,000 blocks".
pub fn count(number: u64, noun: &str) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    format!("{} {noun}{}", groups.join(","), if number == 1 { "" } else { "s" })
}

/// "a, b, c and 9 more".
pub fn list<T: Display>(items: impl IntoIterator<Item = T>, at_most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(at_most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(harmless("a\x1b[2J\r\u{9b}\u{202e}µ\n"), "a\\u001b[2J\\u000d\\u009b\\u202eµ\n");
    }

    #[test]
    fn any_timestamp_can_be_shown() {
        assert_eq!(time(Timestamp(1_500_000)), "1970-01-01T00:00:01Z");
        assert_eq!(time(Timestamp(u64::MAX)), "9999-12-31T23:59:59Z");
    }

    #[test]
    fn counts_and_lists_read_well() {
        assert_eq!([count(1, "block"), count(1_234_567, "record")], ["1 block", "1,234,567 records"]);
        assert_eq!(list(1..=5, 2), "1, 2 and 3 more");
    }
}
