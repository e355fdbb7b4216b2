//! `custos-reconstruct follow`. `custos_client::follow` gets the blocks, and one thread here writes their records out.

mod batch;
mod destinations;
mod documents;
mod monitor;
mod options;
mod pipeline;
mod state;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use custos_client::follow::{self, Settings};
use custos_client::ongoing::HostSweep;
use custos_evidence::NodeId;
use custos_host::cli::terminal::{Outcome, count, note};
use custos_host::monitoring::http;
use custos_host::os::{process, service};
use custos_net::StopSignal;
use monitor::Monitor;
pub(crate) use options::Options;
use pipeline::Pipeline;
use state::StateDir;
use tokio::sync::mpsc;

/// Each holds one block, still compressed.
const WAITING_PARCELS: usize = 8;

pub(crate) fn run(options: Options) -> Result<Outcome> {
    process::forbid_core_dumps();
    let (key, listener) = (options.reader.key()?, http::bind(options.http)?);
    let monitor = Arc::new(Monitor::default());
    custos_net::run(async {
        let mut stop_signal = StopSignal::listen()?;
        let reader = options.reader.connect_for_long(key).await?;
        options.output.iter().try_for_each(|path| reader.ensure_not_ours(path))?;
        let (dir, saved) = StateDir::open(&options.state, reader.fleet().id())?;
        let skips_history = options.skip_history && saved.is_none();
        let mut state = saved.unwrap_or_default();
        if skips_history {
            state.position.sweep = HostSweep::from(custos_host::now());
        }
        let selection = options.selection();
        state.select(&selection);
        selection.warn_if_empty(reader.fleet());
        let (destination, position) = (options.destination()?, state.position.clone());
        let (sender, parcels) = mpsc::channel(WAITING_PARCELS);
        let pipeline = Pipeline::new(destination, options.format, dir, state, Arc::clone(&monitor));
        let mut output = pipeline.start(parcels)?;

        listener.into_iter().for_each(|listener| http::serve(listener, Arc::clone(&monitor)));
        let (runtime, watched) = (tokio::runtime::Handle::current(), Arc::clone(&monitor));
        service::ready(move || {
            drop(watched.logs.lock());
            let _ = runtime.block_on(runtime.spawn(async {}));
        });
        let is_wanted = Box::new(move |log: &NodeId| selection.has(&log.name));
        let settings = Settings { is_wanted, is_once: options.once, skips_history };
        let followed = tokio::select! {
            biased;
            written = &mut output => return written?.map(|()| Outcome::AllIsWell),
            () = stop_signal.wait() => None,
            followed = follow::run(reader, position, settings, sender, Arc::clone(&monitor.logs)) => Some(followed),
        };
        service::stopping();
        monitor.is_stopping.store(followed.is_none(), Ordering::Relaxed);
        let written = loop {
            tokio::select! {
                written = &mut output => break written?,
                () = stop_signal.wait() => ensure!(!monitor.is_stopping.swap(true, Ordering::Relaxed), "interrupted; the next run repeats what was not confirmed"),
            }
        };
        written?;
        if !options.once {
            return followed.transpose().map(|_| Outcome::AllIsWell);
        }
        ensure!(followed.transpose()?.is_some(), "interrupted; the same command goes on from here");
        let counts = monitor.counts.lock();
        note(format_args!(
            "Passed on {}, {} and {}. Set aside: {}.",
            count(counts.records, "record"),
            count(counts.gaps, "gap"),
            count(counts.findings, "finding"),
            counts.set_aside
        ));
        Ok(Outcome::finding_if(counts.has_bad_news))
    })
}
