//! `config.toml`, a daemon's settings for its own host. What concerns the fleet is in the roster.

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use crate::cli::{terminal, text};
use crate::os::files;

pub const CONFIG_FILE: &str = "config.toml";

/// Beside it. Each `*.toml` there adds to it.
pub const DROP_IN_DIR: &str = "conf.d";
const MAX_DROP_INS: usize = 1024;

/// `init` is the command that makes such a folder, for the error message.
pub fn read<T: DeserializeOwned>(dir: &Path, init: &str) -> Result<T> {
    read_with(dir, init, &drop_ins(&[dir.join(DROP_IN_DIR)])?)
}

pub fn read_with<T: DeserializeOwned>(dir: &Path, init: &str, drop_ins: &[PathBuf]) -> Result<T> {
    let path = dir.join(CONFIG_FILE);
    match path.try_exists() {
        Ok(false) => bail!("{} has no {CONFIG_FILE}; check --dir, or run `{init}` first", dir.display()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("cannot look into {}: {error}; run this as root, or as the folder's owner", dir.display())
        }
        _ => read_together(&path, drop_ins),
    }
}

/// The files of these folders that add to a configuration, in order.
pub fn drop_ins(dirs: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let is_one = |path: &PathBuf| {
        path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"))
            && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    };
    let mut all = Vec::new();
    for dir in dirs.iter().filter(|dir| dir.is_dir()) {
        let paths = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = paths.with_context(|| format!("cannot read {}", dir.display()))?;
        paths.retain(is_one);
        ensure!(paths.len() <= MAX_DROP_INS, "{} has more than {MAX_DROP_INS} files", dir.display());
        paths.sort_unstable();
        all.extend(paths);
    }
    Ok(all)
}

/// Tables are joined. A key that two files give different values is an error, so that their order does not matter.
pub fn read_together<T: DeserializeOwned>(path: &Path, drop_ins: &[PathBuf]) -> Result<T> {
    if drop_ins.is_empty() {
        return text::read_toml(path);
    }
    let mut whole: Table = text::read_toml(path)?;
    // The whole is at fault since this file came.
    let mut culprit = whole.clone().try_into::<T>().is_err().then_some(path);
    for drop_in in drop_ins {
        let added = add(&mut whole, text::read_toml(drop_in)?, "");
        added.with_context(|| format!("{} is not valid", drop_in.display()))?;
        culprit = whole.clone().try_into::<T>().is_err().then(|| culprit.unwrap_or(drop_in));
    }
    whole.try_into().map_err(|error: toml::de::Error| {
        anyhow!("{} is not valid: {}", culprit.unwrap_or(path).display(), terminal::one_line(error.to_string().trim()))
    })
}

fn add(whole: &mut Table, more: Table, prefix: &str) -> Result<()> {
    for (key, value) in more {
        match (whole.get_mut(&key), value) {
            (None, value) => drop(whole.insert(key, value)),
            (Some(Value::Table(known)), Value::Table(more)) => add(known, more, &format!("{prefix}{key}."))?,
            (Some(known), value) => {
                ensure!(*known == value, "an earlier file gives `{prefix}{key}` another value; keep one")
            }
        }
    }
    Ok(())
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

/// Where a daemon that `init` is making will listen. `configured` is from a file that was there before.
pub fn choose_listen(
    flag: Option<SocketAddr>,
    configured: Option<SocketAddr>,
    usual: SocketAddr,
) -> Result<SocketAddr> {
    if let Some((flag, configured)) = flag.zip(configured).filter(|(flag, configured)| flag != configured) {
        bail!("--listen is {flag}, but {CONFIG_FILE} has the daemon listen on {configured}; make them agree");
    }
    Ok(configured.or(flag).unwrap_or(usual))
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
