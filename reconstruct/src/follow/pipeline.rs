//! The thread that turns parcels into documents, hands those to the destination, and then saves the cursor.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use custos_client::follow::{Item, Parcel};
use custos_evidence::NodeId;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::batch::Batch;
use super::destinations::{Destination, Fatal, Refused};
use super::documents::{self, Format};
use super::monitor::{Counts, Monitor};
use super::state::{State, StateDir};

const BATCH_BYTES: usize = 1 << 20;
/// After a kill, what was passed on within about this time comes again.
const SAVE_EVERY: Duration = Duration::from_secs(2);
/// An audit event whose end has not come is passed on as it is, once its log has been quiet for so long.
const WAIT_FOR_EVENT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(100);
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];

pub(super) struct Pipeline {
    outlet: Outlet,
    format: Format,
    state: State,
    /// When each log with open events last had a block.
    last_blocks: BTreeMap<NodeId, Instant>,
    save_at: Option<Instant>,
}

pub(super) struct Outlet {
    pub(super) batch: Batch,
    /// Of the batch.
    pub(super) counts: Counts,
    destination: Box<dyn Destination>,
    dir: StateDir,
    monitor: Arc<Monitor>,
}

impl Pipeline {
    pub(super) fn new(
        destination: Box<dyn Destination>,
        format: Format,
        dir: StateDir,
        state: State,
        monitor: Arc<Monitor>,
    ) -> Self {
        monitor.set_aside_file.get_or_init(|| dir.set_aside_path());
        let last_blocks = state.open_events.keys().map(|log| (log.clone(), Instant::now())).collect();
        let outlet = Outlet { batch: Batch::default(), counts: Counts::default(), destination, dir, monitor };
        Self { outlet, format, state, last_blocks, save_at: None }
    }

    /// It ends when the parcels do, or the follower is stopping.
    pub(super) fn start(self, parcels: mpsc::Receiver<Parcel>) -> Result<oneshot::Receiver<Result<()>>> {
        let ((sender, ended), runtime) = (oneshot::channel(), Handle::current());
        std::thread::Builder::new().name("output".into()).spawn(move || sender.send(self.run(parcels, &runtime)))?;
        Ok(ended)
    }

    fn run(mut self, mut parcels: mpsc::Receiver<Parcel>, runtime: &Handle) -> Result<()> {
        while !self.outlet.is_stopping() {
            match runtime.block_on(async { tokio::time::timeout(TICK, parcels.recv()).await }) {
                Ok(Some(parcel)) => self.take(parcel)?,
                Ok(None) => return self.close_events(Duration::ZERO).and_then(|()| self.save()),
                Err(_) => {}
            }
            if parcels.is_empty() {
                self.close_events(WAIT_FOR_EVENT)?;
                self.outlet.flush()?;
            }
            if self.save_at.is_some_and(|at| Instant::now() >= at) {
                self.close_events(WAIT_FOR_EVENT * 15)?;
                self.save()?;
            }
        }
        self.save()
    }

    fn take(&mut self, parcel: Parcel) -> Result<()> {
        if let Parcel::Log { log, item: Some(item), .. } = &parcel {
            let mut events = self.state.open_events.remove(log).unwrap_or_default();
            documents::write(log, item, self.format, &mut events, &mut self.outlet)?;
            if !events.is_empty() {
                self.state.open_events.insert(log.clone(), events);
                self.last_blocks.insert(log.clone(), Instant::now());
            }
            self.outlet.counts.blocks += u64::from(matches!(item, Item::Block { .. }));
        }
        self.state.position.apply(parcel);
        self.save_at.get_or_insert(Instant::now() + SAVE_EVERY);
        Ok(())
    }

    fn close_events(&mut self, quiet_for: Duration) -> Result<()> {
        for (log, _) in self.last_blocks.extract_if(.., |_, at| at.elapsed() >= quiet_for) {
            for event in self.state.open_events.remove(&log).unwrap_or_default().close_all() {
                documents::write_event(&log, &event, &mut self.outlet)?;
                self.save_at.get_or_insert(Instant::now() + SAVE_EVERY);
            }
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        self.outlet.flush()?;
        let Outlet { destination, dir, monitor, .. } = &mut self.outlet;
        keep_trying(monitor, || destination.confirm())?;
        keep_trying(monitor, || dir.save(&self.state))?;
        self.save_at = None;
        Ok(())
    }
}

impl Outlet {
    pub(super) fn flush_if_full(&mut self) -> Result<()> {
        if self.batch.lines().len() >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if !self.batch.lines().is_empty() {
            let (mut unsent, mut refused) = (Vec::from_iter(self.batch.documents()), Vec::<Refused>::new());
            keep_trying(&self.monitor, || self.destination.send(self.batch.lines(), &mut unsent, &mut refused))?;
            if let Some(first) = refused.first() {
                keep_trying(&self.monitor, || self.dir.set_aside(&refused))?;
                let path = self.dir.set_aside_path();
                tracing::warn!("{} set aside in {}. The first: {}", refused.len(), path.display(), first.reason);
                self.counts.set_aside += refused.len() as u64;
                self.counts.has_bad_news = true;
            }
            self.batch.clear();
        }
        self.monitor.counts.lock().add(std::mem::take(&mut self.counts));
        Ok(())
    }

    fn is_stopping(&self) -> bool {
        self.monitor.is_stopping.load(Ordering::Relaxed)
    }
}

/// Fails only if the follower is stopping, or no try can succeed.
fn keep_trying(monitor: &Monitor, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    let [mut pause, longest] = PAUSES;
    while let Err(error) = work() {
        let error = match error.downcast::<Fatal>() {
            Ok(Fatal(error)) => return Err(error),
            Err(error) => error,
        };
        let trouble = format!("{error:#}");
        if monitor.output_trouble.lock().replace(trouble.clone()).is_none() {
            tracing::warn!("{trouble}. Nothing is lost: the follower waits, and tries again");
        }
        monitor.counts.lock().retries += 1;
        let again = Instant::now() + pause;
        while Instant::now() < again {
            if monitor.is_stopping.load(Ordering::Relaxed) {
                return Err(error).context("stopped while waiting; the next run repeats what was not confirmed");
            }
            std::thread::sleep(TICK);
        }
        pause = longest.min(pause * 2);
    }
    if monitor.output_trouble.lock().take().is_some() {
        tracing::info!("the output works again");
    }
    Ok(())
}
