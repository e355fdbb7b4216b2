//! The results of `check` and of `diff`, as much of them as a page can take.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use custos_evidence::Name;
use custos_host::cli::terminal::{list, one_line};

use crate::case::{Case, bundle_path};
use crate::database::Loaded;
use crate::diff::{self, Comparison};
use crate::sql::{self, Select};
use crate::trace::shortened;

const MAX_ROWS: usize = 25;
const MAX_CELL_CHARACTERS: usize = 300;
const MAX_LISTING_BYTES: usize = 24 << 10;

pub(super) struct Checks {
    pub(super) results: Vec<Check>,
    /// It goes on from "3 of 8 rules are broken".
    pub(super) coverage: String,
}

pub(super) struct Check {
    pub(super) name: String,
    pub(super) columns: Vec<String>,
    /// The first of them.
    pub(super) rows: Vec<Vec<String>>,
    pub(super) count: usize,
}

/// `NODE:SOURCE:FILE`.
#[derive(Clone)]
pub(super) struct HostFile {
    node: Name,
    source: Name,
    pub(super) path: PathBuf,
}

pub(super) struct Compared {
    pub(super) node: Name,
    pub(super) source: Name,
    pub(super) files: String,
    pub(super) comparison: Comparison,
    pub(super) listing: String,
    pub(super) is_cut: bool,
}

/// Keeps the beginning of what is written to it.
#[derive(Default)]
struct Beginning {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Checks {
    pub(super) fn run(loaded: &Loaded, sql: &str, no_records: bool) -> Result<Self> {
        let mut results = Vec::new();
        for Select { name, columns, mut statement } in sql::prepare(&loaded.database, sql)? {
            let (mut rows, mut count) = (Vec::new(), 0);
            let listed = loaded.within_limit(|| {
                sql::for_each_row(&mut statement, |values| {
                    count += 1;
                    if rows.len() < MAX_ROWS && !no_records {
                        rows.push(values.iter().map(|it| shortened(&sql::as_text(it), MAX_CELL_CHARACTERS)).collect());
                    }
                    Ok(())
                })
            });
            listed.with_context(|| format!("cannot check {name:?}"))?;
            results.push(Check {
                name: one_line(&name),
                columns: columns.iter().map(|it| one_line(it)).collect(),
                rows,
                count,
            });
        }
        Ok(Self { results, coverage: sql::coverage(&loaded.database)? })
    }

    pub(super) fn broken(&self) -> impl Iterator<Item = &Check> {
        self.results.iter().filter(|check| check.count > 0)
    }
}

impl Check {
    pub(super) fn cell<'a>(&self, row: &'a [String], column: &str) -> Option<&'a str> {
        row.get(self.columns.iter().position(|name| name == column)?).map(String::as_str)
    }
}

pub(super) fn compare(case: &Case, plain: &[HostFile], syslog: &[HostFile]) -> Result<Vec<Compared>> {
    let mut groups = BTreeMap::<_, Vec<PathBuf>>::new();
    for (file, is_syslog) in plain.iter().map(|it| (it, false)).chain(syslog.iter().map(|it| (it, true))) {
        groups.entry((file.node.clone(), file.source.clone(), is_syslog)).or_default().push(file.path.clone());
    }
    let compare_group = |((node, source, is_syslog), paths): ((Name, Name, bool), Vec<PathBuf>)| {
        let hosts = &case.manifest.bundles;
        ensure!(hosts.contains_key(&node), "the case has no host {node}, only {}", list(hosts.keys(), 20));
        let (files, mut out) = (one_line(&list(paths.iter().map(|it| it.display()), 10)), Beginning::default());
        let comparison = diff::compare_files(
            case.manifest.fleet,
            bundle_path(&case.dir, &node),
            source.clone(),
            paths,
            is_syslog,
            &mut out,
        )?;
        Ok(Compared {
            node,
            source,
            files,
            comparison,
            listing: String::from_utf8_lossy(&out.bytes).into(),
            is_cut: out.is_cut,
        })
    };
    groups.into_iter().map(compare_group).collect()
}

impl Write for Beginning {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = MAX_LISTING_BYTES - self.bytes.len();
        self.bytes.extend(bytes.iter().take(room));
        self.is_cut |= bytes.len() > room;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FromStr for HostFile {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.split_once(':').and_then(|(node, rest)| Some((node, rest.split_once(':')?)));
        let (node, (source, path)) = parts.context("write a host, a source and a file, as in web-1:auth:auth.log")?;
        Ok(Self { node: node.trim().parse()?, source: source.trim().parse()?, path: path.into() })
    }
}
