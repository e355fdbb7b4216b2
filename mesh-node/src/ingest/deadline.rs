//! The protection deadline: the time allowed from a record's arrival to its being hashed in the enclave.
//!
//! A record may have to wait out its thread's rest, and another source's slice in the enclave. Each gets a share.

use std::time::Duration;

use anyhow::Context;
use custos_evidence::body::records;
use custos_host::cli::text;
use serde::Deserialize;

const SHORTEST: Duration = Duration::from_micros(100);
const LONGEST: Duration = Duration::from_secs(1);
/// Longer than this, and a socket's buffer would overflow.
const LONGEST_REST: Duration = Duration::from_millis(20);
/// Roughly what hashing costs on a CPU with SHA instructions.
const NANOS_PER_RECORD: usize = 150;
const BYTES_PER_NANO: usize = 2;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Deadline(pub(crate) Duration);

/// Lengths and bytes.
pub(crate) type Records<'a> = (&'a [u8], &'a [u8]);

impl Deadline {
    /// The least time between two wakings of a source, in which records gather into one batch.
    pub(crate) fn rest(self) -> Duration {
        (self.0 / 8).min(LONGEST_REST)
    }

    /// Cuts records into slices in the enclave. A record is never cut.
    pub(crate) fn slices(self, (lengths, data): Records<'_>) -> Vec<Records<'_>> {
        let (budget, cost) =
            ((self.0 / 4).as_nanos() as usize, |records, bytes| records * NANOS_PER_RECORD + bytes / BYTES_PER_NANO);
        // A length takes a byte at least, so this never counts too few records.
        if cost(lengths.len(), data.len()) <= budget {
            return vec![(lengths, data)];
        }
        let (mut slices, mut rest, mut count, mut bytes) = (Vec::new(), (lengths, data), 0, 0);
        let ends = lengths.iter().enumerate().filter(|(_, byte)| **byte < 0x80).map(|(index, _)| index + 1);
        for (end, record) in ends.zip(records(lengths, data)).filter(|(end, _)| *end < lengths.len()) {
            (count, bytes) = (count + 1, bytes + record.len());
            if cost(count, bytes) >= budget {
                let (own_lengths, own_data) =
                    (rest.0.split_at(end + rest.0.len() - lengths.len()), rest.1.split_at(bytes));
                slices.push((own_lengths.0, own_data.0));
                (rest, count, bytes) = ((own_lengths.1, own_data.1), 0, 0);
            }
        }
        slices.push(rest);
        slices
    }
}

impl Default for Deadline {
    fn default() -> Self {
        Self(Duration::from_millis(1))
    }
}

impl TryFrom<String> for Deadline {
    type Error = anyhow::Error;

    fn try_from(typed: String) -> anyhow::Result<Self> {
        let deadline = text::parse_duration(&typed).ok().filter(|it| (SHORTEST..=LONGEST).contains(it));
        deadline.map(Self).context("`deadline` is from 100us to 1s, with a lower-case unit")
    }
}

#[cfg(test)]
mod tests {
    use custos_sources::Lines;

    use super::*;

    #[test]
    fn turns_are_the_batch_in_order_and_a_shorter_deadline_makes_more_of_them() {
        let mut lines = Lines::default();
        lines.push(&[&b"x\n".repeat(10_000)[..], &[b'y'; 900_000], b"\nz\n"].concat());
        let batch = lines.records().unwrap();
        let slices = ["1s", "1ms", "100 µs"].map(|typed| Deadline::try_from(typed.to_owned()).unwrap().slices(batch));
        assert_eq!(slices.each_ref().map(Vec::len), [1, 8, 62]);
        for slices in slices {
            let (lengths, data): (Vec<_>, Vec<_>) = slices.into_iter().unzip();
            assert!((&lengths.concat()[..], &data.concat()[..]) == batch);
        }
    }
}
