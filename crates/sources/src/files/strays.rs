//! Copies under names that no list foresees, such as `app-1.log` or `app.log.bak2`.
//!
//! Such a name may be another log's. So it counts only once a generation has turned up under it, and then so do the
//! names that differ from it in their numbers.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Context;
use super::content::{Content, unless_unreadable};
use super::mark::{Mark, Relation};
use super::naming::{self, Age};
use super::place::Trail;
use super::seen::Seen;

/// So many of the newest files are opened in the search for one generation.
const MAX_OPENED: usize = 256;

pub(super) struct Stray {
    pub(super) name: Vec<u8>,
    /// A later file that may be a generation too, though its name is of another form.
    pub(super) doubtful: Option<Seen>,
}

/// Looks for the generation of `mark` among the files whose names begin as the log's does.
pub(super) fn find(log: &Path, trail: &Trail, mark: &Mark, context: &mut Context) -> io::Result<Option<Stray>> {
    let (live, copies) = (Seen::at(log)?, context.folders.copies_of(log, trail)?);
    let mut files = context.folders.namesakes(log, trail, |_| true)?;
    files.retain(|file| {
        file.identity.born >= mark.identity.born && live.iter().chain(&copies).all(|it| it.identity != file.identity)
    });
    files.sort_by_key(|file| (file.identity != mark.identity, std::cmp::Reverse(file.changed)));
    let log = trail.link.as_ref().map_or(log, |link| link.target());
    let may_hold_it = |file: &&Seen| file.identity == mark.identity || !is_named_as_a_twin(&file.path, log);
    for file in files.iter().filter(may_hold_it).take(MAX_OPENED) {
        let relation = Content::open(file, &context.private).and_then(|mut content| mark.relation(&mut content));
        if unless_unreadable(relation)? != Some(Relation::Continues) {
            continue;
        }
        let name = naming::without_packing(name_of(&file.path)).to_vec();
        // A generation is written after the one before it, and no more once the log's present file is there.
        let times = file.modified..=live.as_ref().map_or(std::time::Duration::MAX, |live| live.identity.born);
        let stem = naming::stem_of(log);
        let is_doubtful = |other: &&Seen| {
            let is_of_a_log = naming::rotation_of(name_of(&other.path)).is_some();
            other.length > 0
                && times.contains(&other.modified)
                && !is_of_a_log
                && !naming::is_like(name_of(&other.path), &name, stem)
        };
        return Ok(Some(Stray { doubtful: files.iter().find(is_doubtful).cloned(), name }));
    }
    Ok(None)
}

/// `mail.info` and `mail-all.log` can have the very lines of `mail.log`, and be no copies of it.
fn is_named_as_a_twin(file: &Path, log: &Path) -> bool {
    let letters = |name: &[u8]| Vec::from_iter(name.iter().copied().filter(u8::is_ascii_alphabetic));
    let name = naming::without_packing(name_of(file));
    !name.starts_with(name_of(log)) && letters(name) != letters(name_of(log))
}

/// `app.log~` and `app.log.bak` are what an editor leaves, too. No editor counts, dates or packs its backups.
pub(super) fn is_surely_rotated(copy: &Seen, log: &Path) -> bool {
    let numbers = |path| naming::numbers(name_of(path)).len();
    copy.age != Some(Age::Unknown) || numbers(&copy.path) > numbers(log) || copy.is_packed()
}

fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}
