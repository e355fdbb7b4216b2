//! A join token: the key with which a new host may connect to the delegate, and where that is.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::{Address, Digest, PublicKey, SecretKey, Timestamp};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "custos-token-";
const CHECK_BYTES: usize = 4;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub seed: [u8; 32],
    pub fleet: Digest,
    pub delegate: PublicKey,
    pub addresses: Vec<Address>,
    /// For error messages. The delegate goes by its own record.
    pub expires: Timestamp,
}

impl Token {
    pub fn key(&self) -> SecretKey {
        SecretKey::from_seed(&self.seed)
    }

    pub fn to_text(&self) -> String {
        let bytes = encode(self);
        format!("{PREFIX}1-{}{}", hex::encode(&bytes), hex::encode(&Digest::of(&[&bytes]).0[..CHECK_BYTES]))
    }
}

/// Letter case, quotes around it and line breaks within it do not matter.
impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let parts = text.trim_matches(['"', '\'']).strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
        let (version, digits) = parts.context("it is not a join token; `custos-admin token` prints one")?;
        ensure!(version == "1", "it is a token of another version than 1; upgrade Custos");
        let bytes = hex::decode(digits).unwrap_or_default();
        let whole =
            bytes.split_last_chunk::<CHECK_BYTES>().filter(|(it, check)| Digest::of(&[it]).0.starts_with(*check));
        whole.and_then(|(it, _)| decode(it).ok()).context("the token is cut short or changed; copy it again")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_mailed_and_shows_damage() {
        let addresses = vec!["a.example:7400".parse().unwrap()];
        let (fleet, delegate) = (Digest([2; 32]), PublicKey([3; 32]));
        let token = Token { seed: [1; 32], fleet, delegate, addresses, expires: Timestamp(4) };
        let text = token.to_text();
        let mailed = format!(" \"{}\n  {}\"\n", text[..70].to_uppercase(), &text[70..]);
        assert_eq!(mailed.parse::<Token>().unwrap(), token);
        for damaged in [&text[..text.len() - 2], &text.replacen("0101", "0102", 1)] {
            assert!(damaged.parse::<Token>().unwrap_err().to_string().contains("copy it again"));
        }
        assert!(text.replacen("-1-", "-2-", 1).parse::<Token>().unwrap_err().to_string().contains("upgrade"));
    }
}
