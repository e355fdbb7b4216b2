//! `custos-node move-key`: from `state/sealing.key` to a systemd credential that only this host's TPM opens.
//!
//! The file may be the only copy of the key. So it goes last, when a daemon that systemd has just started says that it
//! opened its state with the credential.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use custos_host::cli::terminal;
use custos_host::fleet::key_file;
use custos_host::os::{control, files};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::backend::Kind;
use crate::backend::sealing_key::{self, CREDENTIAL};
use crate::config::folder::Folder;
use crate::driver::requests::{ControlRequest, RUN_COMMAND};

/// The first that looks for a credential in `/etc/credstore.encrypted`.
const OLDEST_SYSTEMD: u32 = 251;
const MAX_KEY_FILE_BYTES: u64 = 1024;
const MAX_CREDENTIAL_BYTES: usize = 16 << 10;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The systemd unit that runs this node
    #[arg(long, default_value = "custos-node.service")]
    unit: String,
    /// Where that unit looks for the credential custos-sealing-key
    #[arg(long, default_value = "/etc/credstore.encrypted", value_name = "DIR")]
    credstore: PathBuf,
}

/// A daemon's answer. It prefers a credential to the file, and does not start if that does not open its state.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeyInUse {
    process: u32,
    is_credential: bool,
}

struct KeyFile {
    file: File,
    contents: Zeroizing<Vec<u8>>,
}

impl KeyInUse {
    pub(crate) fn of_this_process() -> Result<Self> {
        Ok(Self { process: std::process::id(), is_credential: sealing_key::from_credential()?.is_some() })
    }
}

pub(crate) fn run(folder: &Folder, options: &Options) -> Result<()> {
    folder.ensure_initialized()?;
    ensure!(Kind::of(folder)? == Kind::Software, "an sgx node has no sealing key to move: its CPU seals its state");
    let path = folder.sealing_key();
    let Some(key_file) = KeyFile::open(folder)? else {
        let is_moved = ask_daemon(folder)?.is_credential;
        ensure!(is_moved, "{} is gone, and the node has no credential; put the file back", path.display());
        terminal::note("The sealing key is a credential already; nothing changed.");
        return Ok(());
    };
    switch_to_credential(folder, options, &key_file.contents)
        .with_context(|| format!("the key stays in {}", path.display()))?;
    custos_host::os::process::become_owner_of(&folder.0)?;
    key_file.erase(folder).with_context(|| format!("the node uses the credential, but {} stays", path.display()))?;
    terminal::note(format_args!("The node uses the credential {CREDENTIAL}, and {} is erased.", path.display()));
    Ok(())
}

fn switch_to_credential(folder: &Folder, options: &Options, key: &[u8]) -> Result<()> {
    check_systemd_version()?;
    let before = ask_the_units_daemon(folder, &options.unit)?;
    ensure_lasting(&options.credstore, folder)?;
    let path = options.credstore.join(CREDENTIAL);
    let is_new = !path.try_exists().with_context(|| format!("cannot look for {}; run this as root", path.display()))?;
    if is_new {
        // It might be read from the very file that is to go.
        ensure!(
            !before.is_credential,
            "{} has a credential {CREDENTIAL} that is not {}; name its folder with --credstore, or take it out of the unit",
            options.unit,
            path.display()
        );
        let encrypted = encrypt(key)?;
        files::create_private_dir(&options.credstore)?;
        files::replace(&path, &encrypted, files::PRIVATE)?;
    } else {
        check_credential(&files::read_limited(&path, MAX_CREDENTIAL_BYTES)?, key).with_context(|| {
            format!("{} is in the way; remove it if no other node needs it, and try again", path.display())
        })?;
    }
    let restarted = restart_with_credential(folder, &options.unit, &before);
    if restarted.is_err() && is_new {
        fs::remove_file(&path).with_context(|| format!("the node does not take {}; remove it", path.display()))?;
        if let Err(error) = systemctl(&["restart", "--", &options.unit]) {
            tracing::warn!("the node does not start without the credential either: {error:#}");
        }
    }
    restarted
}

/// systemd also looks in `/run/credstore.encrypted`, which the next reboot empties.
fn ensure_lasting(credstore: &Path, folder: &Folder) -> Result<()> {
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    let credstore = std::path::absolute(credstore)?;
    let nearest = credstore.ancestors().find(|path| path.exists()).context("there is no such folder")?;
    let is_in_memory = TMPFS_AND_RAMFS.contains(&(rustix::fs::statfs(nearest)?.f_type as u32));
    let lasts_as_long_as_the_node = nearest.metadata()?.dev() == folder.0.metadata()?.dev();
    ensure!(
        !is_in_memory || lasts_as_long_as_the_node,
        "{} is in memory, so a reboot would lose the key; give --credstore a folder on a disk",
        credstore.display()
    );
    Ok(())
}

fn check_systemd_version() -> Result<()> {
    let version = systemctl(&["show", "--property=Version", "--value"])?;
    let major = version.split(|it: char| !it.is_ascii_digit()).find_map(|digits| digits.parse::<u32>().ok());
    let major = major.context("systemd does not tell its version")?;
    ensure!(major >= OLDEST_SYSTEMD, "this takes systemd {OLDEST_SYSTEMD} or later, and this host runs {major}");
    Ok(())
}

fn encrypt(key: &[u8]) -> Result<Vec<u8>> {
    let encrypted = systemd_creds(&["encrypt", "--with-key=tpm2"], key)
        .context("cannot bind it to a TPM; `systemd-creds has-tpm2` shows what this host lacks")?;
    check_credential(&encrypted, key).map(|()| encrypted)
}

fn check_credential(encrypted: &[u8], key: &[u8]) -> Result<()> {
    let decrypted = Zeroizing::new(systemd_creds(&["decrypt"], encrypted)?);
    ensure!(decrypted.trim_ascii() == key.trim_ascii(), "the credential does not hold this node's key");
    Ok(())
}

fn restart_with_credential(folder: &Folder, unit: &str, before: &KeyInUse) -> Result<()> {
    systemctl(&["restart", "--", unit])?;
    let after = ask_the_units_daemon(folder, unit)?;
    ensure!(after.process != before.process, "systemd did not restart the node");
    ensure!(
        after.is_credential,
        "systemd gives the node no credential; {unit} needs LoadCredentialEncrypted={CREDENTIAL}"
    );
    Ok(())
}

fn ask_the_units_daemon(folder: &Folder, unit: &str) -> Result<KeyInUse> {
    let main_process = systemctl(&["show", "--property=MainPID", "--value", "--", unit])?;
    ensure!(main_process != "0", "{unit} is not running; start it, or name the node's unit with --unit");
    let in_use = ask_daemon(folder)?;
    ensure!(
        main_process == in_use.process.to_string(),
        "{unit} does not run the node in {}; name the unit that does with --unit",
        folder.0.display()
    );
    Ok(in_use)
}

fn ask_daemon(folder: &Folder) -> Result<KeyInUse> {
    control::ask(&folder.0, RUN_COMMAND, &ControlRequest::KeyInUse)
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    Ok(String::from_utf8_lossy(&output("systemctl", arguments, b"")?).trim().into())
}

fn systemd_creds(arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    output("systemd-creds", &[arguments, &[&format!("--name={CREDENTIAL}"), "-", "-"]].concat(), input)
}

/// The input must fit in a pipe.
fn output(program: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    let (stdin, mut writer) = io::pipe()?;
    writer.write_all(input)?;
    drop(writer);
    let output = Command::new(program).args(arguments).stdin(Stdio::from(stdin)).output();
    let output = output.with_context(|| format!("cannot run {program}, which comes with systemd"))?;
    let said = terminal::one_line(String::from_utf8_lossy(&output.stderr).trim());
    ensure!(output.status.success(), "`{program} {}` failed: {said}", arguments.join(" "));
    Ok(output.stdout)
}

impl KeyFile {
    /// `None` if there is none. This runs as root, so a link must not lead it to a file that is not the node's.
    fn open(folder: &Folder) -> Result<Option<Self>> {
        let path = folder.sealing_key();
        let file = match open_without_following(&path) {
            Ok(file) => file,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => bail!("cannot open {}: {error}; it must be no link, and this takes root", path.display()),
        };
        let metadata = file.metadata()?;
        let is_the_nodes = metadata.is_file() && metadata.uid() == folder.0.metadata()?.uid();
        ensure!(is_the_nodes, "{} must be a file of the user who owns {}", path.display(), folder.0.display());
        let mut contents = Zeroizing::new(Vec::with_capacity(MAX_KEY_FILE_BYTES as usize));
        (&file).take(MAX_KEY_FILE_BYTES).read_to_end(&mut contents)?;
        let is_key = str::from_utf8(&contents).ok().and_then(key_file::parse_secret).is_some();
        ensure!(is_key, "{} is not a key file as `init` wrote it", path.display());
        Ok(Some(Self { file, contents }))
    }

    /// The name goes first, so that a crash leaves no file of zeros in the key's place.
    fn erase(self, folder: &Folder) -> io::Result<()> {
        fs::remove_file(folder.sealing_key())?;
        files::sync_dir(&folder.state())?;
        self.file.write_all_at(&vec![0; self.contents.len()], 0)?;
        self.file.sync_all()
    }
}

fn open_without_following(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}
