//! Names and addresses. Their alphabets are so small that they are safe in any terminal, path or page.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::fmt;
use core::net::Ipv6Addr;
use core::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::Error;

/// The name of a node, reader, collector or source. Its clones share the text, since a report has millions.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl Name {
    pub const MAX_LENGTH: usize = 64;
    const OWN_SOURCE: &str = "custos";

    /// The source under which a node records its own events, such as starts and stops.
    pub fn own_source() -> Self {
        Self(Self::OWN_SOURCE.into())
    }

    pub fn is_own_source(&self) -> bool {
        self.as_str() == Self::OWN_SOURCE
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Letter case and surrounding spaces do not matter.
impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim();
        let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
        if !starts_well || name.len() > Self::MAX_LENGTH || !name.bytes().all(is_name_byte) {
            return Err(Error::invalid(format!(
                "{:?} is not a valid name: use 1 to {} letters, digits, '.', '-' or '_', starting with a letter or digit",
                shortened(text),
                Self::MAX_LENGTH
            )));
        }
        Ok(Self(name.to_ascii_lowercase().into()))
    }
}

/// One key generation of one node. Each has a log of its own, numbered from block 1.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId {
    pub name: Name,
    pub generation: u32,
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.generation {
            1 => write!(f, "{}", self.name),
            later => write!(f, "{} (generation {later})", self.name),
        }
    }
}

/// Where a member can be dialled: `host:port`, the host being a DNS name, an IPv4 address or `[an IPv6 address]`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(String);

impl Address {
    const MAX_HOST_LENGTH: usize = 253;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn port(&self) -> u16 {
        self.0.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).unwrap_or(0)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_host = |host: &str| match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(ip) => ip.parse::<Ipv6Addr>().is_ok(),
            None => (1..=Self::MAX_HOST_LENGTH).contains(&host.len()) && host.bytes().all(is_name_byte),
        };
        let parts = text.trim().rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
        match parts {
            Some((host, port)) if port != 0 && is_host(host) => {
                Ok(Self(format!("{}:{port}", host.to_ascii_lowercase())))
            }
            _ => Err(Error::invalid(format!(
                "{:?} is not a valid address: write host:port with a port from 1 to 65535, such as 10.0.0.5:7401",
                shortened(text)
            ))),
        }
    }
}

macro_rules! text_conversions {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}
text_conversions!(Name, Address);

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b".-_".contains(&byte)
}

fn shortened(text: &str) -> String {
    text.chars().take(80).collect()
}
