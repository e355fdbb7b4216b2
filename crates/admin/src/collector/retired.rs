//! `report/history/retired/`: a file for each closed host that the report no longer has in memory.

use std::path::{Path, PathBuf};

use anyhow::Result;
use custos_evidence::pass::Pass;
use custos_evidence::{Fleet, Name, Signed};
use custos_host::fleet::passes::{PASS_FILES, Passes, file_of};
use custos_host::os::files;
use custos_net::Net;
use custos_report::RetiredHosts;

use super::history::{HistoryFiles, read_if_there};

#[derive(Clone)]
pub(crate) struct RetiredFiles {
    dir: PathBuf,
    passes: Passes,
    /// It alone writes passes.
    net: Net,
}

impl RetiredFiles {
    /// They lie within the history, because they are of no use without the ledger that goes with that.
    pub(crate) fn new(admin_dir: &Path, history: &HistoryFiles, net: Net) -> Self {
        Self { dir: history.dir().join("retired"), passes: Passes::of(admin_dir), net }
    }

    fn folder_of(&self, name: &Name) -> PathBuf {
        self.dir.join(format!("{:02x}", file_of(name) % 256))
    }
}

impl RetiredHosts for RetiredFiles {
    fn groups(&self) -> u16 {
        PASS_FILES
    }

    fn passes_in(&self, group: u16) -> Result<Vec<Signed<Pass>>> {
        self.passes.in_file(group)
    }

    fn pass_of(&self, name: &Name, fleet: &Fleet) -> Result<Option<Signed<Pass>>> {
        self.passes.find(name, fleet)
    }

    fn keep_pass(&self, pass: &Signed<Pass>) -> Result<()> {
        self.net.keep_pass(pass)
    }

    fn read(&self, name: &Name) -> Result<Vec<u8>> {
        read_if_there(&self.folder_of(name).join(name.as_str()))
    }

    fn write(&self, name: &Name, file: &[u8]) -> Result<()> {
        files::create_private_dir(&self.dir)?;
        files::create_private_dir(&self.folder_of(name))?;
        files::replace(&self.folder_of(name).join(name.as_str()), file, files::PRIVATE)
    }
}
