//! The address in a SOCKADDR record, which is the bytes of a `struct sockaddr` in hex.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::Record;

#[derive(Debug, PartialEq, Eq)]
pub struct Socket {
    /// `local`, `inet`, `inet6`, `netlink`, `packet` or `other`.
    pub family: &'static str,
    /// An IP address, a path, or `@` and an abstract name.
    pub address: Option<String>,
    pub port: Option<u16>,
}

impl Socket {
    pub fn read(record: &Record<'_>) -> Option<Self> {
        let bytes = hex::decode(Some(record).filter(|it| it.kind == "SOCKADDR")?.field("saddr")?.value).ok()?;
        // The family is in the host's byte order, and every family is below 256.
        let (&([family, 0] | [0, family]), rest) = bytes.split_first_chunk()? else { return None };
        let port = rest.first_chunk().copied().map(u16::from_be_bytes);
        Some(match family {
            1 => Self { family: "local", address: local_address(rest), port: None },
            2 => Self { family: "inet", address: at(rest, 2).map(|it| Ipv4Addr::from_octets(it).to_string()), port },
            // The flow label comes between the port and the address.
            10 => Self { family: "inet6", address: at(rest, 6).map(|it| Ipv6Addr::from_octets(it).to_string()), port },
            16 => Self { family: "netlink", address: None, port: None },
            17 => Self { family: "packet", address: None, port: None },
            _ => Self { family: "other", address: None, port: None },
        })
    }
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Whatever lay in the program's memory follows the NUL.
fn local_address(path: &[u8]) -> Option<String> {
    let (mark, path) = path.strip_prefix(b"\0").map_or(("", path), |name| ("@", name));
    let name = path.split(|byte| *byte == 0).next().filter(|name| !name.is_empty())?;
    Some(format!("{mark}{}", String::from_utf8_lossy(name)))
}
