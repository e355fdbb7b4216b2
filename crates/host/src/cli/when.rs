//! Times as people type them. Every command reads them here.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{ToSpan, ZonedDateTime};

use crate::cli::text;

const FORMS: &str = "write 2026-03-04, '2026-03-04 15:30', 2026-03-04T15:30:00Z, '2h ago', yesterday, today or now";
const TOO_LATE: &str = "that is too far in the future; write a time before the year 9999";

/// A day stands for its beginning or for its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Beginning,
    End,
}

/// The moment and the zone in which times are read.
pub struct Calendar {
    now: jiff::Timestamp,
    /// A minimal host has none, and many times need none.
    zone: Option<TimeZone>,
}

impl Calendar {
    /// With no `zone`, it is this machine's.
    pub fn new(zone: Option<&str>) -> Result<Self> {
        let zone = match zone.map(str::trim) {
            None => TimeZone::try_system().ok(),
            Some(name) if name.eq_ignore_ascii_case("UTC") => Some(TimeZone::UTC),
            Some(name) => Some(TimeZone::get(name).ok().with_context(|| {
                format!("there is no time zone {name:?}; write UTC, or one such as Europe/Berlin, which needs tzdata")
            })?),
        };
        Ok(Self { now: jiff::Timestamp::now(), zone })
    }

    fn zone(&self) -> Result<TimeZone> {
        self.zone.clone().context("this machine's time zone cannot be read; give one with --zone")
    }

    fn today(&self) -> Result<Date> {
        Ok(self.now.to_zoned_datetime(self.zone()?).date())
    }

    pub fn now(&self) -> Timestamp {
        from_jiff(self.now)
    }

    /// Gives the time, and how it was understood.
    pub fn read(&self, typed: &str, edge: Edge) -> Result<(Timestamp, String)> {
        let text = typed.split_whitespace().collect::<Vec<_>>().join(" ");
        let (lower, upper) = (text.to_lowercase(), text.to_uppercase());
        let exact = |time: jiff::Timestamp| (from_jiff(time), format!("{time:.0}"));
        let local = match lower.as_str() {
            "now" => return Ok(exact(self.now)),
            "today" => self.edge_of(self.today()?, edge)?,
            "yesterday" => self.edge_of(self.today()?.yesterday()?, edge)?,
            _ if let Some((amount, _)) = text.rsplit_once(' ').filter(|_| lower.ends_with(" ago")) => {
                let then = self.now.checked_sub(text::parse_duration(amount)?).ok().context("that is too long ago")?;
                return Ok(exact(then));
            }
            _ if !has_year_first(&text) => bail!("{}; {FORMS}", why_not(&lower)),
            _ if let Ok(time) =
                upper.replace(" UTC", "Z").replace(" Z", "Z").replace(" +", "+").replace(" -", "-").parse() =>
            {
                return Ok(exact(time));
            }
            _ if text.len() == "2026-03-04".len() => {
                self.edge_of(text.parse().ok().context("there is no such day")?, edge)?
            }
            _ => self.at(upper.parse().ok().with_context(|| format!("{}; {FORMS}", why_not(&lower)))?)?,
        };
        let zone = local.time_zone().iana_name().map_or_else(|| format!("UTC{}", local.strftime("%:z")), Into::into);
        let (time, utc) = exact(local.timestamp());
        Ok((time, format!("{utc} ({} in {zone})", local.strftime("%a %Y-%m-%d %H:%M:%S"))))
    }

    fn read_until(&self, typed: &str, longest: Duration) -> Result<Timestamp> {
        const FORMS: &str = "write a time in UTC as 2026-12-31T18:00:00Z, or one from now as 2h";
        let lower = typed.trim().to_lowercase();
        let until = if has_year_first(&lower) || lower == "today" {
            self.read(typed, Edge::End).ok().with_context(|| format!("{}; {FORMS}", why_not(&lower)))?.0
        } else {
            let is_a_duration = lower.starts_with(|first: char| first.is_ascii_digit()) && !lower.contains([':', '-']);
            ensure!(is_a_duration, "{}; {FORMS}", why_not(&lower));
            self.now().plus(text::parse_duration(typed)?.min(longest * 2))
        };
        ensure!(until >= self.now(), "that time has passed");
        let days = longest.as_secs() / 86_400;
        ensure!(until <= self.now().plus(longest), "it may last at most {days} days, so that it is not forgotten");
        Ok(until)
    }

    fn edge_of(&self, day: Date, edge: Edge) -> Result<ZonedDateTime> {
        let zone = self.zone()?;
        let beginning = |day: Date| day.to_zoned_datetime(zone.clone());
        let time = match edge {
            Edge::Beginning => beginning(day),
            Edge::End => day.tomorrow().and_then(beginning).and_then(|next| next.checked_sub(1.microsecond())),
        };
        time.ok().context(TOO_LATE)
    }

    fn at(&self, time: DateTime) -> Result<ZonedDateTime> {
        let candidates = self.zone()?.to_ambiguous_zoned_datetime(time);
        ensure!(
            !candidates.is_ambiguous(),
            "the clocks changed then, so that time came twice or not at all; add its offset, as in {time}+01:00"
        );
        candidates.compatible().ok().context(TOO_LATE)
    }
}

/// When something is to end: a time, or a duration from now. It must lie within `longest`.
pub fn parse_until(typed: &str, longest: Duration) -> Result<Timestamp> {
    Calendar::new(None)?.read_until(typed, longest)
}

/// RFC 3339 in UTC, to the microsecond. Such texts sort as the times do.
pub fn precise(time: Timestamp) -> String {
    let time = i64::try_from(time.0).ok().and_then(|micros| jiff::Timestamp::from_microsecond(micros).ok());
    format!("{:.6}", time.unwrap_or(jiff::Timestamp::MAX))
}

fn from_jiff(time: jiff::Timestamp) -> Timestamp {
    Timestamp(time.as_microsecond().try_into().unwrap_or(0))
}

fn has_year_first(text: &str) -> bool {
    matches!(text.as_bytes(), [a, b, c, d, b'-', ..] if [a, b, c, d].iter().all(|it| it.is_ascii_digit()))
}

fn why_not(text: &str) -> &'static str {
    let is_weekday = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
        .iter()
        .any(|day| text.trim_start_matches("last ").starts_with(day));
    match (has_year_first(text), text.starts_with(|first: char| first.is_ascii_digit())) {
        (true, _) if text.ends_with(char::is_alphabetic) => {
            "abbreviations of zones are ambiguous, so use an offset or --zone"
        }
        (true, _) => "there is no such day or time",
        _ if is_weekday => "a weekday is ambiguous, since it does not say which week",
        (_, true) if text.matches(['/', '.', '-']).count() >= 2 || text.contains('/') => {
            "that date is ambiguous, since countries differ on whether the day or the month comes first"
        }
        (_, true) if text.contains(':') => "a time of day is ambiguous without its date",
        _ => "that is not a time",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, edge: Edge) -> Result<String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let calendar = Calendar { now: "2026-10-27T10:00:00Z".parse().unwrap(), zone: Some(zone) };
        calendar.read(text, edge).map(|(time, _)| precise(time))
    }

    #[test]
    fn every_form_gives_its_moment() {
        for (text, edge, expected) in [
            ("2026-10-25", Edge::Beginning, "2026-10-24T22:00:00.000000Z"),
            ("2026-10-25", Edge::End, "2026-10-25T22:59:59.999999Z"),
            (" 2026-07-01  15:30 ", Edge::End, "2026-07-01T13:30:00.000000Z"),
            ("2026-07-01t15:30:00.5z", Edge::End, "2026-07-01T15:30:00.500000Z"),
            ("2026-07-01 15:30 UTC", Edge::End, "2026-07-01T15:30:00.000000Z"),
            ("2026-10-25 02:30 -05:00", Edge::End, "2026-10-25T07:30:00.000000Z"),
            ("2h Ago", Edge::End, "2026-10-27T08:00:00.000000Z"),
            ("3 days ago", Edge::End, "2026-10-24T10:00:00.000000Z"),
            ("Yesterday", Edge::Beginning, "2026-10-25T23:00:00.000000Z"),
        ] {
            assert_eq!(read(text, edge).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn the_calendars_last_day_is_refused_in_plain_words() {
        assert_eq!(read("9999-12-31", Edge::End).unwrap_err().to_string(), TOO_LATE);
    }

    #[test]
    fn an_end_is_read_as_any_other_time_or_counted_from_now() {
        let calendar = Calendar { now: "2026-10-27T10:00:00Z".parse().unwrap(), zone: Some(TimeZone::UTC) };
        let read = |text| calendar.read_until(text, Duration::from_secs(86_400)).map(precise);
        for text in ["2h", "2026-10-27t12:00:00z", "2026-10-27 13:00 +01:00", " 2026-10-27 12:00"] {
            assert_eq!(read(text).unwrap(), "2026-10-27T12:00:00.000000Z", "{text}");
        }
        for (text, reason) in [
            ("2026-10-26", "has passed"),
            ("2d", "at most 1 days"),
            ("12:00", "without its date"),
            ("tomorrow", "2026-12-31T18:00:00Z"),
        ] {
            assert!(read(text).unwrap_err().to_string().contains(reason), "{text}");
        }
    }

    #[test]
    fn a_machine_without_a_zone_refuses_only_the_times_that_need_one() {
        let calendar = Calendar { now: "2026-10-27T10:00:00Z".parse().unwrap(), zone: None };
        for text in ["2h ago", "2026-10-27T08:00:00Z", "2026-10-27 09:00 +01:00"] {
            assert_eq!(calendar.read(text, Edge::End).unwrap().1, "2026-10-27T08:00:00Z");
        }
        for text in ["today", "2026-10-27", "2026-10-27 08:00"] {
            assert!(calendar.read(text, Edge::End).unwrap_err().to_string().contains("--zone"));
        }
    }

    #[test]
    fn an_ambiguous_time_is_refused_with_the_reason() {
        for (text, reason) in [
            ("03/04/2026", "the day or the month"),
            ("3.4.26", "the day or the month"),
            ("2026-10-25 02:30", "clocks changed"),
            ("2026-03-29 02:30", "clocks changed"),
            ("2026-07-01 15:30 CST", "abbreviations"),
            ("Tuesday", "which week"),
            ("15:30", "without its date"),
            ("2026-02-30", "no such day"),
            ("2 ago", "needs a unit"),
            ("2h", "'2h ago'"),
        ] {
            let error = read(text, Edge::End).unwrap_err().to_string();
            assert!(error.contains(reason), "{text}: {error}");
        }
    }
}
