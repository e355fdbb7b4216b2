//! The switches that the daemon has not sealed yet. They are in a file, so they outlast either process.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use custos_host::os::files;

use super::Report;
use super::switchboard::Switch;

const MAX_UNSEALED: usize = 4096;
const MAX_FILE_BYTES: usize = 8 << 20;

pub(super) struct Reports {
    path: PathBuf,
    pub(super) unsealed: Vec<Report>,
    pub(super) latest: Option<Report>,
}

impl Reports {
    pub(super) fn open(run_dir: &Path) -> Self {
        let path = run_dir.join("unsealed.json");
        let saved = files::read_limited(&path, MAX_FILE_BYTES).ok();
        let unsealed = saved.and_then(|saved| serde_json::from_slice(&saved).ok()).unwrap_or_default();
        Self { path, unsealed, latest: None }
    }

    pub(super) fn add(&mut self, Switch { level, cause, error }: Switch) -> Report {
        match &error {
            Some(error) => tracing::warn!("{cause}: {error}"),
            None => tracing::info!("{cause}: the {} rules are loaded", level.name()),
        }
        // The time since boot rises across restarts, whatever the wall clock does. The file goes at a reboot.
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        let id = Some(uptime.tv_sec as u64 * 1_000_000_000 + uptime.tv_nsec as u64);
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let report = Report { version: 1, id, time, rules: level, cause: cause.into(), error };
        if self.unsealed.len() < MAX_UNSEALED {
            self.unsealed.push(report.clone());
        } else {
            tracing::warn!(
                "{MAX_UNSEALED} switches wait for custos-node, so only auditd's own records tell of this one"
            );
        }
        self.save();
        self.latest.insert(report).clone()
    }

    pub(super) fn forget_up_to(&mut self, id: u64) {
        if self.unsealed.extract_if(.., |report| report.id <= Some(id)).count() > 0 {
            self.save();
        }
    }

    fn save(&self) {
        let saved = files::replace(&self.path, &serde_json::to_vec(&self.unsealed).unwrap_or_default(), files::PRIVATE);
        let _ = saved.inspect_err(|error| tracing::warn!("a restart would lose the unsealed switches: {error:#}"));
    }
}
