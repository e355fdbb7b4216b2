//! The line of `fleet.toml` that gives a new node the key to encrypt to, since it logs before it is enrolled.
//!
//! It is a comment, because release 0.1 refuses a fleet file with a key that it does not know.

use anyhow::{Context, Result, ensure};
use custos_evidence::Digest;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::keyring::Epoch;

const PREFIX: &str = "custos-epoch-";
const OPENING: &str = "Keep this line; new nodes";
const CHECK_BYTES: usize = 4;

/// Either end will do, so that a damaged line is refused, and not taken for a plain fleet's file.
pub(super) fn is_one(line: &str) -> bool {
    let line = line.trim_start().to_ascii_lowercase();
    line.starts_with('#') && (line.contains(PREFIX) || line.contains(&OPENING.to_ascii_lowercase()))
}

pub(super) fn write(epoch: Epoch, fleet: &Digest) -> String {
    let bytes = encode(&epoch);
    format!("# {OPENING} encrypt to {PREFIX}1-{}{}", hex::encode(&bytes), hex::encode(check(&bytes, fleet)))
}

pub(super) fn parse(line: &str, fleet: &Digest) -> Result<Epoch> {
    const DAMAGED: &str = "its line with the key for encryption is changed, or is another fleet's; copy the file again";
    let line = line.to_ascii_lowercase();
    let (version, digits) = line.split_once(PREFIX).and_then(|(_, rest)| rest.split_once('-')).context(DAMAGED)?;
    ensure!(
        version == "1",
        "its key for encryption is of another version than 1; copy the file again, or else upgrade Custos"
    );
    let bytes = hex::decode(digits.trim()).unwrap_or_default();
    let intact = bytes.split_last_chunk::<CHECK_BYTES>().filter(|(epoch, sum)| check(epoch, fleet) == **sum);
    intact.and_then(|(epoch, _)| decode(epoch).ok()).context(DAMAGED)
}

/// Nobody could read what a node encrypted to a mistyped key.
fn check(epoch: &[u8], fleet: &Digest) -> [u8; CHECK_BYTES] {
    Digest::of(&[&fleet.0, epoch]).0.first_chunk().copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use custos_evidence::wrap::WrapKey;

    use super::*;

    #[test]
    fn the_line_survives_case_and_spaces_and_shows_damage() {
        let (epoch, fleet) = (Epoch { number: 300, key: WrapKey([0xab; 32]) }, Digest([1; 32]));
        let line = write(epoch, &fleet);
        let edited = format!("  {} \t", line.to_uppercase());
        assert!(is_one(&edited) && parse(&edited, &fleet).unwrap() == epoch);
        let complaint = |line: &str, fleet| parse(line, &fleet).unwrap_err().to_string();
        assert!(complaint(&line.replacen("abab", "abac", 1), fleet).contains("copy the file again"));
        assert!(complaint(&line[..line.len() - 1], fleet).contains("copy the file again"));
        let cut = line.split(PREFIX).next().unwrap();
        assert!(is_one(cut) && complaint(cut, fleet).contains("copy the file again"));
        assert!(complaint(&line, Digest([2; 32])).contains("another fleet's"));
        assert!(complaint(&line.replace("-1-", "-2-"), fleet).contains("upgrade"));
    }
}
