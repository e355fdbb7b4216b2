//! What `set --require-source` does to the terms.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_evidence::delegation::NamePattern;
use custos_evidence::terms::{RequiredSource, Terms};
use custos_host::cli::terminal::{duration, list};
use custos_host::cli::text;

use crate::commands::terms::set::millis;

const SHORTEST_SILENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// Alert if a logging node lacks this source. With --node, that pattern also covers nodes that join later. May be repeated
    #[arg(long = "require-source", value_name = "NAME", group = "changes")]
    required: Vec<Name>,
    /// Also alert if it has had no record for this long
    #[arg(long, value_name = "TIME", requires = "required", value_parser = text::parse_duration)]
    silent_for: Option<Duration>,
    /// End what --require-source has asked, with the same --node. May be repeated
    #[arg(long = "unrequire-source", value_name = "NAME", group = "changes")]
    unrequired: Vec<Name>,
}

impl Options {
    pub(crate) fn is_empty(&self) -> bool {
        self.required.is_empty() && self.unrequired.is_empty()
    }

    pub(crate) fn apply(&self, nodes: Option<&NamePattern>, terms: &mut Terms) -> Result<()> {
        ensure!(self.silent_for.is_none_or(|it| it >= SHORTEST_SILENCE), "--silent-for is at least 1s");
        let (nodes, all) = (nodes.cloned().map_or_else(|| "*".parse(), Ok)?, &mut terms.required_sources);
        for source in &self.unrequired {
            if all.extract_if(.., |it| (&it.source, &it.nodes) == (source, &nodes)).count() == 0 {
                custos_host::cli::terminal::note(format_args!("There is no requirement of {source} for just {nodes}."));
            }
            let others = list(all.iter().filter(|it| it.source == *source).map(|it| &it.nodes), 20);
            if !others.is_empty() {
                custos_host::cli::terminal::note(format_args!("{source} is still required of {others}."));
            }
        }
        for source in &self.required {
            ensure!(
                !source.is_own_source(),
                "{source} is the node's own record of starts and stops; name another source"
            );
            let new = RequiredSource {
                source: source.clone(),
                nodes: nodes.clone(),
                silent_for_ms: self.silent_for.map(millis),
            };
            match all.iter_mut().find(|it| (&it.source, &it.nodes) == (source, &nodes)) {
                Some(known) => *known = new,
                None => all.push(new),
            }
        }
        Ok(())
    }
}

pub(crate) fn describe(RequiredSource { source, nodes, silent_for_ms }: &RequiredSource) -> String {
    let limit = silent_for_ms.map(|limit| format!(" (silent for at most {})", duration(Duration::from_millis(limit))));
    format!("{source} on {nodes}{}", limit.unwrap_or_default())
}
