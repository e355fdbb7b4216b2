//! Where fetched records and bundle entries go.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_evidence::{bundle, proof};
use custos_host::cli::terminal;
use custos_host::os::files::{PRIVATE, Replacement};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Buffered output. A regular file appears only at [`Output::finish`], so a failed run leaves none that looks whole.
pub(crate) struct Output<'a> {
    writer: BufWriter<Box<dyn Write>>,
    replacement: Option<Replacement<'a>>,
    path: &'a Path,
    label: String,
}

impl<'a> Output<'a> {
    /// `-` is standard output.
    pub(crate) fn create(path: &'a Path) -> Result<Self> {
        Self::create_with(path, Replacement::begin)
    }

    /// For a caller that holds a lock on the path.
    pub(crate) fn create_again(path: &'a Path) -> Result<Self> {
        Self::create_with(path, Replacement::begin_again)
    }

    fn create_with(path: &'a Path, begin: fn(&'a Path, u32) -> Result<Replacement<'a>>) -> Result<Self> {
        let (mut label, mut replacement, path) = (path.display().to_string(), None, past_links(path));

        let writer: Box<dyn Write> = if path.as_os_str() == "-" {
            label = "standard output".into();
            Box::new(io::stdout())
        } else if !is_regular(path) && !path.is_dir() {
            // A rename would replace the pipe or /dev/null itself.
            Box::new(open_special(path).with_context(|| format!("cannot write {label}"))?)
        } else {
            Box::new(replacement.insert(begin(path, PRIVATE)?).file().try_clone()?)
        };
        Ok(Self { writer: BufWriter::with_capacity(256 << 10, writer), replacement, path, label })
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).with_context(|| format!("cannot write {}", self.label))
    }

    fn flush(&mut self) -> Result<()> {
        self.writer.flush().with_context(|| format!("cannot write {}", self.label))
    }

    /// A file from an earlier fetch may be the last good copy, so one that `may_be_worse` moves it aside. So does
    /// any that replaces a bundle or a proof.
    pub(crate) fn finish(mut self, may_be_worse: bool) -> Result<()> {
        self.flush()?;
        if (may_be_worse || is_evidence(self.path))
            && self.replacement.is_some()
            && self.path.metadata().is_ok_and(|earlier| earlier.len() > 0)
        {
            let mut names = (1..).map(|number| self.path.with_added_extension(format!("earlier-{number}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            std::fs::rename(self.path, &aside)
                .with_context(|| format!("cannot move the earlier {} aside", self.label))?;
            terminal::note(format_args!("The earlier {} is now {}.", self.label, aside.display()));
        }
        self.replacement.map_or(Ok(()), Replacement::finish)
    }
}

/// None appears unless all could be written. Each comes with its `may_be_worse`.
pub(crate) fn finish_together(mut files: Vec<(Output<'_>, bool)>) -> Result<()> {
    files.iter_mut().try_for_each(|(file, _)| file.flush())?;
    files.into_iter().try_for_each(|(file, may_be_worse)| file.finish(may_be_worse))
}

/// After a wipe, a bundle may be the only copy of a log, and a report may list a proof by its hash.
fn is_evidence(path: &Path) -> bool {
    let mut magic = [0; bundle::MAGIC.len()];
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    is_read && (magic == *bundle::MAGIC || magic.starts_with(proof::MAGIC))
}

/// Whether it is an ordinary file, or would be.
pub(crate) fn is_regular(path: &Path) -> bool {
    path.as_os_str() != "-" && past_links(path).symlink_metadata().map_or(true, |metadata| metadata.is_file())
}

/// `/dev/stdout` and its like stand for an open file, which must not be replaced.
fn past_links(path: &Path) -> &Path {
    let is_followed = path.is_symlink() && path.is_file() && !path.starts_with("/dev") && !path.starts_with("/proc");
    path.canonicalize().ok().filter(|_| is_followed).map_or(path, |target| Box::leak(target.into_boxed_path()))
}

pub(crate) fn ensure_distinct<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let mut seen = std::collections::BTreeSet::new();
    for path in paths.into_iter().filter(|path| *path != Path::new("/dev/null")) {
        let full = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        ensure!(seen.insert(full), "two arguments name the same file, {}; choose another name", path.display());
    }
    Ok(())
}

/// Drawn on stderr, and only if that is a terminal.
pub(crate) fn progress_bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
}

fn open_special(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;

    OpenOptions::new().write(true).create(true).truncate(true).mode(PRIVATE).open(path)
}
