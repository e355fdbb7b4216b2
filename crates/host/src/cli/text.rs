//! Text as people save and type it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use custos_evidence::Address;
use custos_evidence::roster::Role;
use serde::de::DeserializeOwned;

use crate::os::files;

const MAX_TEXT_BYTES: usize = 1 << 20;

/// Reads UTF-8, with or without a byte order mark, or UTF-16 with one. Lines may end in any usual way.
pub fn read(path: &Path) -> Result<String> {
    let text = decode(&files::read_limited(path, MAX_TEXT_BYTES)?);
    let text = text.with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", path.display()))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").trim_end_matches('\x1a').to_owned())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_toml(&read(path)?, path)
}

pub fn parse_toml<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let has_typography = text.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}', '\u{a0}']);
    let hint =
        if has_typography { "\nIt has curly quotes or no-break spaces; type plain ones in their place" } else { "" };
    toml::from_str(text).map_err(|error| {
        let is_in_a_table =
            error.span().is_some_and(|at| text.get(..at.start).is_some_and(|before| before.contains("\n[")));
        let is_misplaced = is_in_a_table && error.message().starts_with("unknown field");
        let place =
            if is_misplaced { "\nIf that key belongs to no table, it must stand above the first [table]" } else { "" };
        anyhow!("{} is not valid: {}{hint}{place}", path.display(), error.to_string().trim())
    })
}

/// For `#[serde(deserialize_with)]` on a file's `version` key.
pub fn version_one<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match serde::Deserialize::deserialize(deserializer)? {
        1 => Ok(1),
        other => Err(serde::de::Error::custom(format!(
            "this release reads version 1 of this file, not version {other}; upgrade Custos"
        ))),
    }
}

pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = &text.trim().replace(['µ', 'μ'], "u");
    if text.parse::<f64>().is_ok() {
        bail!("a duration needs a unit: write {text}s or {text}ms, or m, h, d or y");
    }
    // Capitals are refused and not folded, because "1M" is a month to some tools and a minute to others.
    humantime::parse_duration(text).ok().filter(|_| !text.contains(char::is_uppercase)).with_context(|| {
        format!("{text:?} is not a duration; write a number and a lower-case unit, such as 500ms, 10s, 2m (minutes), 12h, 90d or 1y")
    })
}

/// `None` unless it is a number with a unit.
pub fn parse_size(text: &str) -> Option<u64> {
    text.trim().parse::<bytesize::ByteSize>().ok().filter(|_| text.contains(char::is_alphabetic)).map(|size| size.0)
}

pub fn role_parser() -> impl TypedValueParser<Value = Role> {
    const ROLES: [Role; 3] = [Role::Peer, Role::Logger, Role::Auditor];
    PossibleValuesParser::new(ROLES.map(Role::name))
        .try_map(|typed| ROLES.into_iter().find(|role| role.name().eq_ignore_ascii_case(&typed)).ok_or("no such role"))
}

pub fn parse_listen(text: &str) -> Result<SocketAddr> {
    let address: Address = text.parse()?;
    let resolved = address.as_str().to_socket_addrs().ok().and_then(Iterator::min);
    resolved.with_context(|| format!("cannot resolve {address}; give an IP address of this host, such as 0.0.0.0:7401"))
}

/// The address at which others reach a daemon that listens on `listen`.
pub fn advertised(listen: SocketAddr, chosen: Option<Address>) -> Result<Address> {
    match chosen {
        Some(address) => Ok(address),
        None if listen.ip().is_unspecified() => format!("{}:{}", host_name(), listen.port())
            .parse()
            .context("this host's name cannot be dialled; give its address with --advertise"),
        None => Ok(listen.to_string().parse()?),
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// UTF-8, or UTF-16 with a byte order mark.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors).then(|| text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let utf16: Vec<u8> = "\u{feff}µ = 1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["µ = 1\n".as_bytes(), "\u{feff}µ = 1\r\n".as_bytes(), "µ = 1\r".as_bytes(), &utf16] {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(read(file.path()).unwrap(), "µ = 1\n");
        }
        std::fs::write(&file, b"\xb5 = 1").unwrap();
        assert!(read(file.path()).unwrap_err().to_string().contains("save it as UTF-8"));
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(read(Path::new("/dev/zero")).unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn a_duration_needs_a_clear_unit() {
        assert_eq!(parse_duration(" 1m 30s ").unwrap(), Duration::from_secs(90));
        assert_eq!(parse_duration("1.5s").unwrap(), Duration::from_millis(1500));
        assert!(parse_duration("10").unwrap_err().to_string().contains("write 10s or 10ms"));
        assert!(parse_duration("1M").is_err());
    }
}
