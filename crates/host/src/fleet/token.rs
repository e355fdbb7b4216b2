//! A join token: the key with which a new host may connect to the delegate, and where that is.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use custos_evidence::delegation::Scope;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::pass::Purpose;
use custos_evidence::{Address, Digest, PublicKey, SecretKey};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "custos-token-";
const CHECK_BYTES: usize = 4;
const MAX_BYTES: usize = 4096;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub seed: [u8; 32],
    pub fleet: Digest,
    pub delegate: PublicKey,
    pub addresses: Vec<Address>,
    /// So that a slip shows before any key is made. The delegate goes by its own record.
    pub scope: Scope,
    /// A token that has one is of version 2, in which it follows the rest.
    #[serde(skip)]
    pub purpose: Option<Purpose>,
}

impl Token {
    pub fn key(&self) -> SecretKey {
        SecretKey::from_seed(&self.seed)
    }

    pub fn to_text(&self) -> String {
        let (version, bytes) = match self.purpose {
            None => (1, encode(self)),
            Some(purpose) => (2, encode(&(self, purpose))),
        };
        format!("{PREFIX}{version}-{}{}", hex::encode(&bytes), hex::encode(&Digest::of(&[&bytes]).0[..CHECK_BYTES]))
    }
}

/// Letter case, text around it and line breaks within it do not matter.
impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let parts = text.split_once(PREFIX).and_then(|(_, rest)| rest.split_once('-'));
        let (version, digits) = parts.context("it is not a join token; `custos-admin token` prints one")?;
        let open: fn(&[u8]) -> Option<Self> = match version {
            "1" => |bytes| decode(bytes).ok(),
            "2" => |bytes| decode(bytes).ok().map(|(token, purpose)| Self { purpose: Some(purpose), ..token }),
            _ => bail!("it is a token of another version than 1 or 2; upgrade Custos"),
        };
        let pairs = digits.as_bytes().as_chunks::<2>().0.iter().take(MAX_BYTES);
        let bytes: Vec<u8> = pairs.map_while(|pair| hex::decode(pair).ok()?.pop()).collect();
        // Words that follow it may begin with hex digits.
        let whole = (0..=bytes.len()).rev().find_map(|end| {
            let (token, check) = bytes[..end].split_last_chunk::<CHECK_BYTES>()?;
            Digest::of(&[token]).0.starts_with(check).then(|| open(token))?
        });
        whole.context("the token is cut short or changed; copy it again")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_mailed_and_shows_damage() {
        let addresses = vec!["a.example:7400".parse().unwrap()];
        let (fleet, delegate) = (Digest([2; 32]), PublicKey([3; 32]));
        let token = Token {
            seed: [1; 32],
            fleet,
            delegate,
            addresses,
            scope: Scope { names: "*".parse().unwrap(), roles: Vec::new(), expires: Default::default() },
            purpose: None,
        };
        let text = token.to_text();
        let mailed = format!("# mine\nTOKEN={}\n  {}\nadd this", text[..70].to_uppercase(), &text[70..]);
        assert_eq!(mailed.parse::<Token>().unwrap(), token);
        for damaged in [&text[..text.len() - 2], &text.replacen("0101", "0102", 1)] {
            assert!(damaged.parse::<Token>().unwrap_err().to_string().contains("copy it again"));
        }
        assert!(text.replacen("-1-", "-3-", 1).parse::<Token>().unwrap_err().to_string().contains("upgrade"));
        let ephemeral = Token { purpose: Some(Purpose::Ephemeral), ..token };
        assert_eq!(ephemeral.to_text().parse::<Token>().unwrap(), ephemeral);
    }
}
