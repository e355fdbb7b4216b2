//! Fetching with an archive beside the fleet, or in its place.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_archive::format::Membership;
use custos_archive::{Archive, NodeArchive, Store, WindowPlace};
use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId, SecretKey, SignedRoster, Span, Window};
use custos_host::cli::terminal::note;
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster_if_there};
use custos_host::os::files;
use custos_protocol::wire::Dossier;

use crate::reader::{Manner, Reader};
use crate::survey::Survey;

/// An archive that has a run, and the newer of its roster and the folder's.
pub struct Opened {
    pub archive: Archive,
    pub roster: SignedRoster,
    fleet_file: FleetFile,
    membership: Option<Membership>,
}

/// `dir` needs nothing but the reader's key. If it lacks the fleet's file, it gets the archive's.
pub fn open(store: Store, dir: &Path, key: &SecretKey) -> Result<Opened> {
    let (path, address) = (dir.join(FLEET_FILE), store.address.clone());
    let known_id = path.exists().then(|| FleetFile::read(&path)).transpose()?.map(|file| file.id());
    let known = known_id.map(|id| read_roster_if_there(dir, &id)).transpose()?.flatten();
    let archive = Archive::open(Arc::new(store), known_id, known.as_ref().map(|roster| &*roster.fleet))?;
    let latest =
        archive.latest.as_ref().with_context(|| format!("there is no archive in {address}; check that name"))?;
    let (id, membership) = (latest.index().fleet, archive.membership()?);
    let archived = membership.as_ref().map(|membership| membership.open(&id)).transpose()?;
    let roster = match (known, archived) {
        (Some(known), Some(archived)) => {
            if archived.fleet.supersedes(&known.fleet) {
                archived
            } else {
                known
            }
        }
        (known, archived) => {
            known.or(archived).context("the archive's roster is lost; give --dir a folder that has one")?
        }
    };
    if let Some(membership) = membership.as_ref().filter(|_| known_id.is_none()) {
        let is_listed = roster.fleet.roster().readers.iter().any(|reader| reader.key == key.public());
        ensure!(is_listed, "the fleet in {address} has no reader with the key in {}", dir.display());
        files::replace(&path, &membership.fleet_file, files::PUBLIC)?;
        note(format_args!("Took {} from the archive. Compare its fingerprint with your records: {id}", path.display()));
    }
    let fleet_file = FleetFile::read(&path)?;
    ensure!(fleet_file.id() == id, "{} is not of the fleet in {address}; remove it", path.display());
    Ok(Opened { archive, roster, fleet_file, membership })
}

/// A reader with the archive's roster and keyrings.
pub async fn connect(
    Opened { archive, roster, fleet_file, membership }: Opened,
    dir: &Path,
    key: SecretKey,
    timeout: Duration,
    manner: Manner,
) -> Result<(Reader, Arc<Archive>)> {
    if !archive.unusable.is_empty() {
        note("The archive's newest index is damaged, so its last blocks may be lacking; `archive --verify` says more.");
    }
    let mut reader = Reader::start(dir, key, timeout, fleet_file, Some(roster), manner).await?;
    for terms in membership.iter().flat_map(|membership| &membership.replaced_terms) {
        let mut earlier = reader.fleet().clone();
        let keyring = earlier.set_terms(terms).ok().and(earlier.keyring().cloned());
        Arc::make_mut(&mut reader.replaced_keyrings).extend(keyring);
    }
    reader.open_keyrings()?;
    Ok((reader, Arc::new(archive)))
}

/// Has the reader take from the archive what no holder has of this node.
pub async fn attach(reader: &mut Reader, archive: Arc<Archive>, node: &Name) -> Result<()> {
    let (archive, mut roster) = (Arc::new(NodeArchive::new(archive, node.clone())), Arc::clone(&reader.roster));
    reader.archive = Some(Arc::clone(&archive));
    let recall = move || {
        archive.visit_notes(|notes| {
            let is_news =
                |pass: &_| roster.fleet.verify_pass(pass).is_ok_and(|it| roster.fleet.generation(&it.id()).is_none());
            if let Some(pass) = notes.pass.filter(is_news) {
                Arc::make_mut(&mut Arc::make_mut(&mut roster).fleet).recall(pass);
            }
        })?;
        anyhow::Ok(roster)
    };
    reader.roster = tokio::task::spawn_blocking(recall).await??;
    Ok(())
}

/// Adds the archive's findings and its highest block. Says whether it has any block of that log.
pub async fn add_to_survey(reader: &Reader, origin: &NodeId, survey: &mut Survey) -> Result<bool> {
    let Some(archive) = reader.archive.clone() else { return Ok(false) };
    let (roster, origin, mut grown) = (Arc::clone(&reader.roster), origin.clone(), std::mem::take(survey));
    let add = move || {
        let mut cache = ChainCache::default();
        let mut take = |dossier| grown.take(dossier, &origin, &roster.fleet, &mut cache);
        archive.visit_notes(|notes| take(Dossier { findings: notes.findings, ..Dossier::default() }))?;
        let highest = archive.highest(origin.generation)?;
        let chunk = Span::single(highest).map(|last| archive.first_chunk(origin.generation, last)).transpose()?;
        let last = chunk.flatten().and_then(|(_, chunk)| Some(StoredBlock::decode(chunk?.blocks.last()?).ok()?.header));
        take(Dossier { highest: last.map(Sighting::Header), ..Dossier::default() });
        // If its last pack is lost, those blocks are a gap, and not the end of the log.
        grown.highest = grown.highest.max(highest);
        grown.conclude(&origin, &roster.fleet);
        anyhow::Ok((grown, highest > 0))
    };
    let (grown, has_blocks) = tokio::task::spawn_blocking(add).await??;
    *survey = grown;
    Ok(has_blocks)
}

/// `None` with no archive, or no block of that log in it.
pub(crate) async fn locate(reader: &Reader, origin: &NodeId, window: Window) -> Result<Option<WindowPlace>> {
    let (Some(archive), generation) = (reader.archive.clone(), origin.generation) else { return Ok(None) };
    let place = tokio::task::spawn_blocking(move || archive.locate(generation, window)).await??;
    Ok(Some(place).filter(|place| *place != WindowPlace::default()))
}
