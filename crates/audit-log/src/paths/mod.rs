//! The full paths of the files in an event.
//!
//! A PATH record has a name as the program gave it. A relative one begins at the working directory, or at a folder that
//! the program has open, as when `rm -r` walks a tree. Of that folder the kernel tells only the inode: the PARENT
//! record names the working directory even then. So the caller remembers which path each inode had in other events.

mod descriptors;

use std::collections::HashMap;

use descriptors::Descriptors;

use crate::{Field, Record};

/// Twice what the kernel takes in one name.
const MAX_PATH_BYTES: usize = 8192;
const MAX_ITEMS: usize = 1024;
const MAX_OPERANDS: usize = 16;
/// A rename has so many.
const MAX_PARENTS: usize = 2;
const FILE_TYPE_BITS: u64 = 0o170_000;
const FOLDER_TYPE: u64 = 0o040_000;

/// What the records of one event say about files.
#[derive(Default)]
pub struct Files {
    pub items: Vec<Item>,
    pub cwd: Option<String>,
    descriptors: Descriptors,
    /// The beginning of the command line, with a NUL between its words.
    pub title: Option<String>,
}

/// One PATH record.
pub struct Item {
    /// The caller's own number for the record.
    pub record: i64,
    pub name: Option<String>,
    /// `NORMAL`, `PARENT`, `CREATE`, `DELETE` or `UNKNOWN`. Old kernels give none.
    pub nametype: Option<String>,
    /// `DEVICE:INODE`, if it is a folder.
    pub folder: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Resolved {
    pub path: String,
    pub basis: Basis,
}

/// What a path rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// The name, or its PARENT's, is absolute.
    Name,
    Cwd,
    /// Another event names the folder.
    Inode,
    /// The folder is not known. It may be the working directory, or lie at or below one on the command line.
    Guess,
}

impl Basis {
    pub fn name(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Cwd => "cwd",
            Self::Inode => "inode",
            Self::Guess => "guess",
        }
    }
}

impl Files {
    /// Takes each record of the event, with a number by which the caller knows it.
    pub fn add(&mut self, number: i64, record: &Record<'_>) {
        match record.kind {
            "SYSCALL" => self.descriptors = Descriptors::read(record),
            "CWD" if self.cwd.is_none() => self.cwd = record.field("cwd").and_then(text).filter(|it| is_absolute(it)),
            "PROCTITLE" => self.title = record.field("proctitle").and_then(text),
            "PATH" if self.items.len() < MAX_ITEMS => self.items.push(Item::read(number, record)),
            _ => {}
        }
    }

    /// The folders whose paths [`Files::resolve`] would like to know. Most events need none.
    pub fn folders_sought(&self) -> impl Iterator<Item = &str> {
        let is_in_doubt = |item: &Item| item.name.as_ref().is_none_or(|it| self.descriptors.any() && !is_absolute(it));
        let items = if self.items.iter().any(is_in_doubt) { &self.items[..] } else { &[] };
        items.iter().filter_map(|item| item.folder.as_deref())
    }

    /// One path for one of its items, or none, or several guesses. `folders` has the paths of those that were sought.
    pub fn resolve(&self, item: &Item, folders: &HashMap<&str, String>) -> Vec<Resolved> {
        let known = |item: &Item| folders.get(item.folder.as_deref()?);
        let by_own_inode = known(item).map(|path| join(path, "", Basis::Inode));
        let Some(name) = item.name.as_deref() else { return Vec::from_iter(by_own_inode) };
        let has_descriptor = self.has_descriptor(item);
        let is_stand_in = has_descriptor && item.is("PARENT") && item.name == self.cwd;
        if is_absolute(name) && !is_stand_in {
            return vec![join(name, "", Basis::Name)];
        }
        if let Some(cwd) = self.cwd.as_deref().filter(|_| !has_descriptor) {
            return vec![join(cwd, name, Basis::Cwd)];
        }
        if item.is("PARENT") {
            return Vec::from_iter(by_own_inode);
        }
        let parents = self.parents_of(name);
        let under = |parent: &&Item| match parent.name.as_deref() {
            Some(path) if is_absolute(path) && parent.name != self.cwd => Some(join(path, last(name), Basis::Name)),
            _ => known(parent).map(|path| join(path, last(name), Basis::Inode)),
        };
        let mut found = Vec::from_iter(parents.iter().filter_map(under));
        if parents.len() == 1 && found.len() == 1 {
            return found;
        }
        if let Some(by_own_inode) = by_own_inode {
            return vec![by_own_inode];
        }
        // Kernels differ in which of a rename's two parents comes first.
        found.iter_mut().for_each(|it| it.basis = Basis::Guess);
        if found.len() < MAX_PARENTS {
            found.extend(self.guesses(name));
        }
        found.sort_by(|one, other| one.path.cmp(&other.path));
        found.dedup();
        found
    }

    /// A rename deletes its old name first, and then whatever had the new one.
    pub(crate) fn is_first_name(&self, item: &Item) -> bool {
        self.items.iter().find(|it| !it.is("PARENT")).is_some_and(|it| it.record == item.record)
    }

    fn has_descriptor(&self, item: &Item) -> bool {
        let is_old_name = self.is_first_name(item);
        match item.is("PARENT") {
            true => self.descriptors.any(),
            false if is_old_name && !item.is("CREATE") => self.descriptors.for_old_name,
            false => self.descriptors.for_new_name,
        }
    }

    /// The different folders that `name` may lie in.
    fn parents_of(&self, name: &str) -> Vec<&Item> {
        let folder_part = name.trim_end_matches('/').rsplit_once('/').map(|(folder, _)| folder);
        let fits = |parent: &&Item| match (parent.name.as_deref(), folder_part) {
            (Some(named), Some(part)) => named.trim_end_matches('/').ends_with(part),
            (Some(named), None) => is_absolute(named) && !self.is_parent_of_absolute_name(named),
            (None, _) => true,
        };
        let mut parents = Vec::from_iter(self.items.iter().filter(|it| it.is("PARENT")).take(MAX_PARENTS).filter(fits));
        parents.dedup_by(|one, other| (&one.name, &one.folder) == (&other.name, &other.folder));
        parents
    }

    fn is_parent_of_absolute_name(&self, parent: &str) -> bool {
        let mut names = self.items.iter().filter(|it| !it.is("PARENT")).filter_map(|it| it.name.as_deref());
        parent.ends_with('/') && names.any(|name| name.strip_prefix(parent).is_some_and(|rest| rest == last(name)))
    }

    fn guesses(&self, name: &str) -> Vec<Resolved> {
        let cwd = self.cwd.as_deref();
        let in_full =
            |operand: &String| Some(join(if is_absolute(operand) { "/" } else { cwd? }, operand, Basis::Guess));
        let operands = operands(self.title.as_deref().unwrap_or_default());
        let named = Vec::from_iter(operands.iter().filter(|it| last(it) == name).filter_map(in_full));
        if !named.is_empty() {
            return named;
        }
        // A program that walks a tree gives one name at a time.
        let trees = if name.contains('/') { &[] } else { &operands[..] };
        // A service works in `/` whatever it does.
        let is_service = cwd == Some("/") && !name.contains('/');
        let may_be_in_cwd = !is_service && (trees.is_empty() || !trees.iter().all(|tree| is_absolute(tree)));
        let in_trees = trees.iter().filter_map(in_full).map(|tree| join(&tree.path, name, Basis::Guess));
        in_trees.chain(cwd.filter(|_| may_be_in_cwd).map(|cwd| join(cwd, name, Basis::Guess))).collect()
    }
}

impl Item {
    fn read(number: i64, record: &Record<'_>) -> Self {
        let mut item = Self { record: number, name: None, nametype: None, folder: None };
        let (mut device, mut inode, mut is_folder) = (None, None, false);
        for field in record.fields() {
            match field.name {
                b"name" => item.name = text(field),
                // Red Hat's kernel 3.10 says `objtype`.
                b"nametype" | b"objtype" => item.nametype = text(field),
                b"dev" => device = text(field),
                b"inode" => inode = field.in_base(10),
                b"mode" => is_folder = field.in_base(8).is_some_and(|mode| mode & FILE_TYPE_BITS == FOLDER_TYPE),
                _ => {}
            }
        }
        item.folder = device.zip(inode).filter(|_| is_folder).map(|(device, inode)| format!("{device}:{inode}"));
        item
    }

    pub fn is(&self, nametype: &str) -> bool {
        self.nametype.as_deref() == Some(nametype)
    }
}

fn text(field: Field<'_>) -> Option<String> {
    field.text().filter(|text| text.len() <= MAX_PATH_BYTES).map(|text| String::from_utf8_lossy(&text).into())
}

/// The words that may name files: the first that are no options. What follows a later option is its value, as in `find /tmp -name x`.
fn operands(title: &str) -> Vec<String> {
    let is_option = |word: &&str| word.starts_with('-');
    let words = title.split('\0').skip(1).filter(|word| !word.is_empty()).skip_while(is_option);
    words.take_while(|word| !is_option(word)).take(MAX_OPERANDS).map(Into::into).collect()
}

fn is_absolute(path: &str) -> bool {
    path.starts_with('/')
}

fn last(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

/// Without `.`, `..` and repeated slashes. No record tells of symbolic links, so `..` is taken at its word.
fn join(folder: &str, name: &str, basis: Basis) -> Resolved {
    let mut parts = Vec::new();
    for part in folder.split('/').chain(name.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    Resolved { path: format!("/{}", parts.join("/")), basis }
}
