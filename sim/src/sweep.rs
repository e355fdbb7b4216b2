//! Flags that take lists and ranges, and every combination of their values.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_host::cli::text;

pub(crate) const HELP: &str = "Any number can be a list or a range: 1,2,4 or 1..8 or 10s..60s:10s or 10..1000000:x10. \
    Every combination is run.";
const MAX_COMBINATIONS: usize = 100_000;

/// A value that is a whole number of some unit, so that a range has no rounding.
pub(crate) trait Value: Copy {
    /// The step of a range that names none.
    const STEP: Option<u64> = None;

    fn parse(text: &str) -> Result<Self>;
    fn units(self) -> u64;
    fn with_units(self, units: u64) -> Self;
}

#[derive(Clone)]
pub(crate) struct Sweep<T>(pub(crate) Vec<T>);

/// A part of the whole, in 10^-9.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Share(u64);

/// So many peers, or a share of them, rounded down.
#[derive(Clone, Copy)]
pub(crate) enum Amount {
    Count(u64),
    Share(Share),
}

#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub(crate) u64);

impl<T: Value> FromStr for Sweep<T> {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut values = Vec::new();
        for item in text.split(',').map(str::trim) {
            ensure!(
                item.len() != 3 || !item.starts_with('0') || !item.bytes().all(|it| it.is_ascii_digit()),
                "a comma parts the values of a list; write a thousand as 1000"
            );
            values.extend(range::<T>(item)?.take(MAX_COMBINATIONS + 1));
            ensure!(values.len() <= MAX_COMBINATIONS, "that is over {MAX_COMBINATIONS} values; use a larger step");
        }
        Ok(Self(values))
    }
}

fn range<T: Value>(text: &str) -> Result<impl Iterator<Item = T> + use<T>> {
    let (ends, step) = text.split_once(':').map_or((text, None), |(ends, step)| (ends, Some(step.trim())));
    let (first, last) = ends.split_once("..").unwrap_or((ends, ends));
    let mut others = step.filter(|step| !step.starts_with(['x', 'X'])).into_iter().chain([last]);
    ensure!(
        others.all(|it| it.contains('%') == first.contains('%')),
        "give a range's ends and step all with %, or none"
    );
    let (first, last) = (T::parse(first.trim())?, T::parse(last.trim())?.units());
    ensure!(first.units() <= last, "a range goes from its lower end to its higher");
    let (factor, step) = match step.map(|step| step.strip_prefix(['x', 'X']).ok_or(step)) {
        Some(Ok(factor)) => (u64::parse(factor)?, 0),
        Some(Err(step)) => (1, T::parse(step)?.units()),
        None if first.units() == last => (1, 1),
        None => (
            1,
            T::STEP
                .filter(|_| !text.contains('%'))
                .context("this range needs a step, as in 10s..60s:10s or 10%..50%:10%")?,
        ),
    };
    let next = move |units: &u64| units.checked_mul(factor)?.checked_add(step);
    ensure!(next(&first.units()).is_none_or(|next| next > first.units()), "the step of that range leads nowhere");
    let units = std::iter::successors(Some(first.units()), next).take_while(move |units| *units <= last);
    Ok(units.map(move |units| first.with_units(units)))
}

/// Each of `so_far` with each of `values`.
pub(crate) fn combine<S: Clone, T: Copy>(so_far: Vec<S>, values: &[T], set: impl Fn(&mut S, T)) -> Result<Vec<S>> {
    ensure!(
        so_far.len() * values.len() <= MAX_COMBINATIONS,
        "the lists and ranges make over {MAX_COMBINATIONS} combinations; shorten one"
    );
    let with = |base: &S, value: &T| {
        let mut combined = base.clone();
        set(&mut combined, *value);
        combined
    };
    Ok(so_far
        .iter()
        .flat_map(|base| values.iter().map(move |value| (base, value)))
        .map(|it| with(it.0, it.1))
        .collect())
}

/// Leaves out what is impossible and says so, unless that is everything.
pub(crate) fn possible<S>(mut all: Vec<S>, check: impl Fn(&S) -> Result<()>) -> Result<Vec<S>> {
    let (before, reason) = (all.len(), all.iter().find_map(|it| check(it).err()));
    all.retain(|it| check(it).is_ok());
    match reason {
        Some(reason) if all.is_empty() => return Err(reason),
        Some(reason) => custos_host::cli::terminal::note(format_args!(
            "Left out {} of {before} combinations. In the first, {reason}.",
            before - all.len()
        )),
        None => {}
    }
    Ok(all)
}

impl Value for u64 {
    const STEP: Option<u64> = Some(1);

    fn parse(text: &str) -> Result<Self> {
        let plain = text.trim().replace('_', "");
        let scientific = plain.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && (0.0..1e18).contains(it));
        plain.parse().ok().or(scientific.map(|it| it as u64)).with_context(|| format!("{text:?} is not a whole number"))
    }

    fn units(self) -> u64 {
        self
    }

    fn with_units(self, units: u64) -> Self {
        units
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self> {
        let duration = text::parse_duration(text)?;
        ensure!(duration <= Duration::from_secs(366 * 86_400), "{text} is over a year");
        Ok(duration)
    }

    fn units(self) -> u64 {
        self.as_nanos() as u64
    }

    fn with_units(self, units: u64) -> Self {
        Self::from_nanos(units)
    }
}

impl Share {
    const WHOLE: u64 = 1_000_000_000;
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn fraction(self) -> f64 {
        self.0 as f64 / Self::WHOLE as f64
    }
}

impl Value for Share {
    fn parse(text: &str) -> Result<Self> {
        parse_fraction(text).map(|fraction| Self((fraction * Self::WHOLE as f64).round() as u64))
    }

    fn units(self) -> u64 {
        self.0
    }

    fn with_units(self, units: u64) -> Self {
        Self(units)
    }
}

pub(crate) fn parse_fraction(text: &str) -> Result<f64> {
    let (number, scale) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    ensure!(!text.contains(".."), "this flag takes a list, such as 1e-6,1e-4, but no range");
    ensure!(text.trim() != "1", "1 could mean 1% or 100%; write one of those");
    match number.trim().parse::<f64>().map(|number| number / scale) {
        Ok(fraction) if (0.0..=1.0).contains(&fraction) => Ok(fraction),
        _ => bail!("{text:?} is not from 0 to 100%; write it as 1%, 0.01 or 1e-2"),
    }
}

impl Amount {
    pub(crate) fn rounded_up(self, whole: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            Self::Share(share) => whole - Self::Share(Share(Share::WHOLE - share.0)).of(whole),
        }
    }

    pub(crate) fn of(self, whole: u64) -> u64 {
        match self {
            Self::Count(count) => count,
            Self::Share(share) => (u128::from(whole) * u128::from(share.0) / u128::from(Share::WHOLE)) as u64,
        }
    }
}

impl Value for Amount {
    const STEP: Option<u64> = Some(1);

    fn parse(text: &str) -> Result<Self> {
        if text.ends_with('%') {
            Share::parse(text).map(Self::Share)
        } else {
            u64::parse(text)
                .map(Self::Count)
                .map_err(|error| anyhow::anyhow!("{error}; write a share with %, such as 5%"))
        }
    }

    fn units(self) -> u64 {
        let (Self::Count(units) | Self::Share(Share(units))) = self;
        units
    }

    fn with_units(self, units: u64) -> Self {
        if let Self::Count(_) = self { Self::Count(units) } else { Self::Share(Share(units)) }
    }
}

impl Value for Bytes {
    fn parse(text: &str) -> Result<Self> {
        let size = text::parse_size(text.trim_end_matches("/s"));
        size.map(Self).with_context(|| format!("{text:?} is not a size for each second, such as 12KB"))
    }

    fn units(self) -> u64 {
        self.0
    }

    fn with_units(self, units: u64) -> Self {
        Self(units)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn units<T: Value>(text: &str) -> Result<Vec<u64>> {
        Ok(text.parse::<Sweep<T>>()?.0.into_iter().map(T::units).collect())
    }

    #[test]
    fn lists_and_ranges_include_both_ends() {
        assert_eq!(
            units::<u64>("7, 1..3,10..30:10,1e3..1e5:x10").unwrap(),
            [7, 1, 2, 3, 10, 20, 30, 1000, 10_000, 100_000]
        );
        assert_eq!(units::<Duration>("500ms..1s:250ms").unwrap(), [500_000_000, 750_000_000, 1_000_000_000]);
        let shares = "10%..30%:10%,29%".parse::<Sweep<Amount>>().unwrap();
        assert_eq!(Vec::from_iter(shares.0.iter().map(|it| it.of(100))), [10, 20, 30, 29]);
    }

    #[test]
    fn a_slip_is_named() {
        for (text, reason) in [
            ("3..1", "lower end"),
            ("0..9:x2", "nowhere"),
            ("1..9:0", "nowhere"),
            ("1,000", "a thousand"),
            ("1..1e9", "step"),
        ] {
            assert!(units::<u64>(text).unwrap_err().to_string().contains(reason), "{text}");
        }
        assert!(units::<Duration>("1s..9s").is_err() && units::<Amount>("1..9%").is_err());
    }
}
