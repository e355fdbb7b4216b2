//! A command's own log, on stderr. `CUSTOS_LOG` says how much of it, and of which libraries.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

use super::escaping::harmless;
use crate::os::service;

/// Every crate of ours begins with it.
const OUR_TARGET: &str = "custos";

/// For a command that runs many nodes, whose lines would bury its own. Call it before [`super::terminal::run`].
pub fn show_only_if_asked() {
    start(LevelFilter::OFF);
}

/// Only the first call counts.
pub(crate) fn start(unless_told: LevelFilter) {
    let wanted = filter(&std::env::var("CUSTOS_LOG").unwrap_or_default(), unless_told);
    let _ = lines_to(std::io::stderr).with(wanted).try_init();
}

fn lines_to(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> impl Subscriber + Send + Sync {
    // The library's own fields would escape some control characters, and in another way than all our other output.
    let fields = debug_fn(|text, field, value| match field.name() {
        "message" => write!(text, "{value:?}"),
        name => write!(text, "{name}={value:?}"),
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    tracing_subscriber::registry().with(lines.fmt_fields(fields.delimited(" ")).event_format(OneLine))
}

/// A level alone, such as `debug`, is ours. Others are named, as in `debug,libp2p_gossipsub=trace`.
fn filter(typed: &str, unless_told: LevelFilter) -> Targets {
    let parts = typed.split(',').map(|part| part.replace(' ', "")).filter(|part| !part.is_empty());
    let parts: Vec<Targets> = parts.filter_map(|part| part.parse().ok()).collect();
    let ours = parts.iter().find_map(Targets::default_level).unwrap_or(unless_told);
    Targets::new().with_target(OUR_TARGET, ours).with_targets(parts.into_iter().flatten())
}

struct OneLine;

impl<S, N> FormatEvent<S, N> for OneLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let target = event.metadata().target();
        let mut text = if target.starts_with(OUR_TARGET) { String::new() } else { format!("{target}: ") };
        context.format_fields(Writer::new(&mut text), event)?;
        let text = harmless(&text.replace('\n', " "));
        let (level, priority) = match *event.metadata().level() {
            Level::ERROR => ("error", 3),
            Level::WARN => ("warning", 4),
            Level::INFO => ("info", 6),
            Level::DEBUG => ("debug", 7),
            Level::TRACE => ("trace", 7),
        };
        if service::logs_to_journal() {
            // The journal adds the time, and reads the priority from the prefix.
            return writeln!(line, "<{priority}>{text}");
        }
        writeln!(line, "{} {level}: {text}", humantime::format_rfc3339_millis(SystemTime::now().max(UNIX_EPOCH)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_as_in_all_other_output() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "a\x07\x1b[2J\t\u{9b}";
        tracing::subscriber::with_default(lines_to(file.reopen().unwrap()), || tracing::warn!(peer = 7, "{text}"));
        let line = std::fs::read_to_string(file.path()).unwrap();
        assert!(line.ends_with("a\\u0007\\u001b[2J\\u0009\\u009b peer=7\n"), "{line}");
    }

    #[test]
    fn a_level_alone_is_ours_and_a_library_must_be_named() {
        let shown = |typed: &str, level: Level| {
            let wanted = filter(typed, LevelFilter::INFO);
            ["custos_node::daemon", "libp2p_swarm"].map(|target| wanted.would_enable(target, &level))
        };
        assert_eq!([shown("", Level::INFO), shown("", Level::DEBUG)], [[true, false], [false, false]]);
        assert_eq!([shown("DEBUG", Level::DEBUG), shown("off", Level::ERROR)], [[true, false], [false, false]]);
        assert_eq!(
            [shown("warn, libp2p=debug", Level::INFO), shown("loud", Level::INFO)],
            [[false, true], [true, false]]
        );
    }
}
