//! Real servers, and kills of either side. `cargo xtask release-check servers` runs each test in namespaces of its own.

mod opensearch;
mod rsyslog;
mod s3;

use std::path::PathBuf;

use crate::chaos::site;
use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, QUICK};

const LINES_PER_ROUND: usize = 10_000;

/// Where one of the variables that `cargo xtask` sets says.
fn installed(variable: &str, path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"))).join(path)
}

fn isolated_mesh() -> Mesh {
    site::build(&[]);
    Mesh::running(QUICK, &NODES[..3])
}

impl Mesh {
    fn feed_round(&self, round: usize) {
        let lines = numbered(round * LINES_PER_ROUND..(round + 1) * LINES_PER_ROUND);
        NODES[..3].iter().for_each(|node| self.feed(node, "app", lines.as_bytes(), ""));
    }
}
