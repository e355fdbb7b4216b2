//! `config.toml`, a daemon's settings for its own host. What concerns the fleet is in the roster.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::cli::text;
use crate::os::files;

pub const CONFIG_FILE: &str = "config.toml";

/// `init` is the command that makes such a folder, for the error message.
pub fn read<T: DeserializeOwned>(dir: &Path, init: &str) -> Result<T> {
    let path = dir.join(CONFIG_FILE);
    match path.try_exists() {
        Ok(false) => bail!("{} has no {CONFIG_FILE}; check --dir, or run `{init}` first", dir.display()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("cannot look into {}: {error}; run this as root, or as the folder's owner", dir.display())
        }
        _ => text::read_toml(&path),
    }
}

/// `rest` follows the keys that both daemons have.
pub fn write(dir: &Path, listen: SocketAddr, about_http: &str, rest: &str) -> Result<()> {
    let text = format!(
        "version = 1\n\n# Where the daemon listens. Peers dial the address in the roster.\nlisten = \"{listen}\"\n\n\
         # {about_http}\n# http = \"{}\"\n{rest}",
        usual_http(listen)
    );
    files::replace(&dir.join(CONFIG_FILE), text.as_bytes(), files::PRIVATE)
}

/// On loopback, 80 ports above `listen`.
pub fn usual_http(listen: SocketAddr) -> SocketAddr {
    let ip = Some(listen.ip()).filter(|ip| ip.is_loopback()).unwrap_or(Ipv4Addr::LOCALHOST.into());
    SocketAddr::new(ip, listen.port().saturating_add(80))
}

/// For `#[serde(deserialize_with)]`.
pub fn listen<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    text::parse_listen(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// `None` is "off".
pub fn optional_listen<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = Some(String::deserialize(deserializer)?).filter(|text| !text.trim().eq_ignore_ascii_case("off"));
    text.map(|text| text::parse_listen(&text)).transpose().map_err(serde::de::Error::custom)
}
