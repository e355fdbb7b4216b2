//! How a reader or a further collector makes its key and asks to be enrolled.

use std::path::Path;

use anyhow::{Result, ensure};
use custos_evidence::enrolment::{PartyEnrolment, PartyKind};
use custos_evidence::{Address, Name, Signed};
use serde::{Deserialize, Serialize};

use crate::cli::{terminal, text};
use crate::fleet::config::{CONFIG_FILE, DROP_IN_DIR};
use crate::fleet::enrol_file::ENROL_FILE;
use crate::fleet::fleet_file::{FLEET_FILE, FleetFile, ROSTER_FILE, TERMS_FILE};
use crate::fleet::key_file;
use crate::os::files;

#[derive(Serialize, Deserialize)]
pub struct PartyFile {
    #[serde(flatten)]
    pub request: Signed<PartyEnrolment>,
    /// Release 0.1 does not say so, and cannot decrypt either.
    #[serde(default)]
    pub knows_lots: bool,
}

/// Repeating it with the same input changes nothing.
pub fn prepare(
    dir: &Path,
    key_file: &str,
    fleet_file: &FleetFile,
    kind: PartyKind,
    name: Name,
    address: Option<Address>,
) -> Result<()> {
    let path = dir.join(ENROL_FILE);
    if !path.exists() {
        files::claim_dir(dir, &[key_file, CONFIG_FILE, DROP_IN_DIR, FLEET_FILE, ROSTER_FILE, TERMS_FILE])?;
    }
    let is_other_kind = path.exists() && !dir.join(key_file).exists();
    ensure!(!is_other_kind, "{} belongs to another member; choose another --dir", dir.display());
    let key = key_file::read_or_create_key(&dir.join(key_file))?;
    let request =
        PartyEnrolment { fleet: fleet_file.id(), kind, name, key: key.public(), addresses: Vec::from_iter(address) };
    let what = format!("the {} {}", kind.name(), request.name);
    let file = PartyFile { request: Signed::new(request, &key), knows_lots: true };
    if path.exists() {
        ensure!(
            read_request(&path)?.is_some_and(|earlier| earlier.request == file.request),
            "{} was made with other flags; repeat those, or choose another --dir",
            dir.display()
        );
    } else {
        fleet_file.write(&dir.join(FLEET_FILE))?;
    }
    // Repeated after an upgrade, this makes the file say so.
    files::replace(&path, (serde_json::to_string_pretty(&file)? + "\n").as_bytes(), files::PUBLIC)?;
    terminal::note(format_args!(
        "{} holds the key of {what}. Give {} to `custos-admin enrol`.",
        dir.display(),
        path.display()
    ));
    Ok(())
}

/// `None` if the file is no reader's or collector's.
pub fn read_request(path: &Path) -> Result<Option<PartyFile>> {
    Ok(serde_json::from_str(&text::read(path)?).ok())
}
