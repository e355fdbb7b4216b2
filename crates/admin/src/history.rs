//! `history.jsonl`: who did what at this collector, and why. What the fleet key signs is in `changes/` too.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_host::cli::terminal;
use custos_host::os::files;
use serde_json::{Value, json};

const HISTORY_FILE: &str = "history.jsonl";
const MAX_REASON_CHARS: usize = 1000;

/// Who is running this command, by its own word. Under `sudo` it is the one who typed that.
pub(crate) fn user() -> String {
    let name = ["SUDO_USER", "USER", "LOGNAME"].iter().find_map(|variable| std::env::var(variable).ok());
    name.unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw())).chars().take(64).collect()
}

pub(crate) fn parse_reason(text: &str) -> Result<String> {
    ensure!(text.chars().count() <= MAX_REASON_CHARS, "a reason has at most {MAX_REASON_CHARS} characters");
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// Call it before acting, so that nothing is done unrecorded.
pub(crate) fn record(dir: &Path, action: &str, by: &str, what: Value) -> Result<()> {
    let (path, time) = (dir.join(HISTORY_FILE), terminal::time(custos_host::now()));
    let line = format!("{}\n", json!({"version": 1, "time": time, "action": action, "by": by, "what": what}));
    let append = || {
        let mut file = OpenOptions::new().create(true).append(true).mode(files::PRIVATE).open(&path)?;
        let length = file.metadata()?.len();
        file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(length))?;
        file.sync_data()
    };
    append().with_context(|| format!("cannot record it in {}, so nothing was done", path.display()))
}
