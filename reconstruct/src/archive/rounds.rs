//! Adding runs to the archive, once or for as long as the command runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use custos_archive::time_stamp::Authority;
use custos_archive::{Archive, Store, Writer};
use custos_client::archiver::{Archiver, Round};
use custos_client::reader::Reader;
use custos_evidence::SecretKey;
use custos_host::cli::terminal::{Outcome, count, list, note};
use custos_host::monitoring::http;
use custos_host::os::{process, service};
use custos_net::StopSignal;
use custos_web::Tls;
use tokio::time::Instant;

use super::Options;
use super::head_file::HeadFile;
use super::monitor::Monitor;

const PAUSE_AFTER_TROUBLE: Duration = Duration::from_secs(300);

struct Rounds<'a> {
    options: &'a Options,
    store: Arc<Store>,
    reader: Reader,
    head_file: Arc<HeadFile>,
    authority: Option<Arc<Authority>>,
    /// `None` at first and after a failure.
    archiver: Option<Archiver>,
    monitor: Arc<Monitor>,
}

pub(super) fn run(options: &Options, store: Store, key: SecretKey) -> Result<Outcome> {
    process::forbid_core_dumps();
    let (listener, monitor) = (http::bind(options.http)?, Arc::new(Monitor::new(options.every)));
    custos_net::run(async {
        let mut stop_signal = StopSignal::listen()?;
        let mut rounds = Rounds {
            options,
            head_file: Arc::new(HeadFile::of(&options.reader.dir, &store.address)?),
            store: Arc::new(store),
            reader: options.reader.connect_for_long(key).await?,
            // --ca and --client-cert are for the bucket.
            authority: options.time_stamp.clone().map(|url| Arc::new(Authority::new(url, &Tls::default()))),
            archiver: None,
            monitor: Arc::clone(&monitor),
        };
        listener.into_iter().for_each(|listener| http::serve(listener, Arc::clone(&monitor)));
        let runtime = tokio::runtime::Handle::current();
        service::ready(move || drop(runtime.block_on(runtime.spawn(async {}))));
        tokio::select! {
            outcome = async { if options.once { rounds.once().await } else { rounds.for_good().await } } => outcome,
            () = stop_signal.wait() => {
                service::stopping();
                ensure!(!options.once, "interrupted; the same command goes on from the last run");
                Ok(Outcome::AllIsWell)
            }
        }
    })
}

impl Rounds<'_> {
    async fn once(&mut self) -> Result<Outcome> {
        let mut has_losses = false;
        let round = loop {
            let round = self.next().await?;
            note(self.describe(&round));
            has_losses |= !round.losses.is_empty();
            if !round.is_behind {
                break round;
            }
        };
        if !round.troubles.is_empty() {
            bail!("{}", list(&round.troubles, 5));
        }
        Ok(Outcome::finding_if(has_losses || !round.with_gaps.is_empty()))
    }

    async fn for_good(&mut self) -> Result<Outcome> {
        loop {
            let (began, mut is_behind) = (Instant::now(), false);
            let troubles = match self.next().await {
                Ok(round) => {
                    (round.blocks > 0).then(|| tracing::info!("{}", self.describe(&round)));
                    is_behind = round.is_behind;
                    round.troubles
                }
                Err(error) => vec![format!("{error:#}")],
            };
            let is_well = troubles.is_empty();
            if self.monitor.end_round(troubles.clone()) {
                tracing::warn!("{}. The archiver will keep trying", list(troubles, 5));
            }
            let pause = if is_well { self.options.every } else { self.options.every.min(PAUSE_AFTER_TROUBLE) };
            tokio::time::sleep_until(if is_behind { began } else { began + pause }).await;
        }
    }

    async fn next(&mut self) -> Result<Round> {
        self.ensure_it_is_the_only_archive()?;
        let mut archiver = match self.archiver.take() {
            Some(archiver) => archiver,
            None => self.open().await?,
        };
        let written_before = archiver.with_writer(|writer| writer.bytes_written).await?;
        let mut round = archiver.round().await?;
        let (head_file, authority, monitor) =
            (Arc::clone(&self.head_file), self.authority.clone(), Arc::clone(&self.monitor));
        round.losses.iter().for_each(|loss| tracing::warn!("{loss}"));
        self.monitor.add_losses(round.losses.len() as u64);
        let (blocks, with_gaps) = (round.blocks, round.with_gaps.len());
        let conclude = move |writer: &Writer| {
            let Some(run) = writer.latest() else { return Vec::new() };
            let written = writer.bytes_written - written_before;
            monitor.add_run(run.index().run, blocks, written, with_gaps);
            if written > 0 && monitor.set_locked(writer.is_locked()) {
                tracing::warn!(
                    "the bucket does not lock these objects; give it a default retention, or use --lock-for"
                );
            }
            let stamped = authority.map_or(Ok(()), |authority| writer.stamp(&authority));
            [head_file.write(run), stamped]
                .into_iter()
                .filter_map(Result::err)
                .map(|error| format!("{error:#}"))
                .collect()
        };
        round.troubles.extend(archiver.with_writer(conclude).await?);
        self.ensure_it_is_the_only_archive()?;
        let untold = archiver.tell_holders().await?;
        if !untold.is_empty() {
            tracing::info!(
                "could not tell these holders what is archived, so they keep it for now: {}",
                list(untold, 20)
            );
        }
        self.archiver = Some(archiver);
        Ok(round)
    }

    /// Holders would delete what only the other archive has, and a slip in --to would do that for good.
    fn ensure_it_is_the_only_archive(&mut self) -> Result<()> {
        self.reader.refresh()?;
        let name = self.reader.name()?;
        let Some((path, other)) =
            self.head_file.others()?.pop().filter(|_| self.reader.fleet().archiver() == Some(&name))
        else {
            return Ok(());
        };
        bail!(
            "holders delete what {name} has archived, and {name} has written to {other}; is --to right? For a second \
             archive, use another reader. To give that one up, remove {}",
            path.display()
        )
    }

    async fn open(&mut self) -> Result<Archiver> {
        let (store, roster) = (Arc::clone(&self.store), Arc::clone(&self.reader.roster));
        let open = move || Archive::open(store, Some(*roster.fleet.id()), Some(&roster.fleet));
        let archive = tokio::task::spawn_blocking(open).await??;
        let latest = archive.latest.as_ref().map_or(0, |run| run.index().run);
        if let Some(head) = self.head_file.read()?.filter(|head| head.run > latest) {
            bail!(
                "this reader has written run {} to {}, which now ends at run {latest}. Is it mounted, and is --to right? \
                 `archive --verify` says what is lost. To go on all the same, remove {}",
                head.run,
                self.store.address,
                self.head_file.path.display()
            );
        }
        let writer = Writer::new(archive, *self.reader.fleet().id(), self.reader.key.clone());
        Archiver::new(self.reader.clone(), writer, self.options.once)
    }

    fn describe(&self, Round { blocks, with_gaps, waiting, .. }: &Round) -> String {
        let mut text = format!(
            "Archived {}. The last run in {} is {}.",
            count(*blocks, "block"),
            self.store.address,
            self.monitor.last_run()
        );
        if *waiting > 0 {
            text += &format!(" The newest blocks of {} wait for their first copy.", count(*waiting as u64, "log"));
        }
        if !with_gaps.is_empty() {
            text += &format!(" These have gaps, which later runs try to fill: {}.", list(with_gaps, 20));
        }
        text
    }
}
