//! `custos-admin enrol`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use custos_evidence::attestation::{Attestation, check_collateral};
use custos_evidence::encoding::encode;
use custos_evidence::enrolment::{Admission, PartyKind};
use custos_evidence::roster::{Backend, Roster};
use custos_evidence::{Error, Name, Span};
use custos_host::cli::terminal::{list, note};
use custos_host::cli::text;
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile, attestation_path};
use custos_host::fleet::joining::{self, PartyFile};
use custos_host::os::files;

use crate::commands::keys::keyring::{self, Since};
use crate::commands::members::addresses;
use crate::commands::signing::closing::{self, Closing};
use crate::commands::signing::{KeyOption, change_with_key, warn_of_shortfalls};
use crate::commands::terms::placement;
use crate::folder::Folder;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    key: KeyOption,
    /// Intel's collateral for the platform of these sgx nodes, as JSON
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// Let a node's next generation replace its keys. Its log so far is closed, and stays fetchable
    #[arg(long)]
    recover: bool,
    /// Give these readers no epoch that had ended by this time: 2026-03-04, '30d ago' or now [default: a new reader gets every epoch]
    #[arg(long, value_name = "TIME", value_parser = keyring::parse_since)]
    from: Option<Since>,
    #[command(flatten)]
    closing: Closing,
    /// The enrol.json of each node, reader or collector, or its folder. If one is refused, none is enrolled
    #[arg(required = true, value_name = "FILE")]
    requests: Vec<PathBuf>,
}

pub(crate) fn run(
    folder: &Folder,
    Options { key, collateral, recover, from, closing, requests }: Options,
) -> Result<()> {
    let (collateral, mut added) = (collateral.as_deref().map(read_collateral).transpose()?, Vec::new());
    folder.config()?;
    let paths = requests.into_iter().map(|path| if path.is_dir() { path.join(ENROL_FILE) } else { path });
    let (mut nodes, mut parties, mut news) = (Vec::new(), Vec::new(), Vec::new());
    for path in paths {
        match joining::read_request(&path)? {
            Some(request) => parties.push((request, path)),
            None => nodes.push((EnrolFile::read(&path)?, path)),
        }
    }
    let readers =
        || parties.iter().map(|(file, _)| file).filter(|file| file.request.unchecked().kind == PartyKind::Reader);
    ensure!(from.is_none() || readers().next().is_some(), "--from is for readers, and none of these is one");
    let mut first_epochs = Vec::new();
    let changed = change_with_key(folder, key.to("enrol"), |roster, terms, fleet_key| {
        for (PartyFile { request, knows_lots }, path) in &parties {
            let context = || format!("cannot enrol {}", path.display());
            if roster.admit_party(request).with_context(context)? == Admission::Added {
                if request.unchecked().kind == PartyKind::Collector && !knows_lots {
                    placement::check_older_collector(terms.as_ref()).with_context(context)?;
                }
                news.push(format!("the {} {}", request.unchecked().kind.name(), request.unchecked().name));
            }
        }
        // An enrolled reader may come again, for earlier epochs.
        for PartyFile { request, .. } in readers() {
            let reader = request.unchecked();
            keyring::admit_reader(reader.key, from, roster, terms, fleet_key)
                .with_context(|| format!("cannot enrol the reader {}", reader.name))?;
        }
        let (mut admitted_files, new_parties) = (Vec::new(), std::mem::take(&mut news));
        let fleet = folder.roster()?.fleet;
        for (file, path) in nodes {
            let request = file.request.unchecked();
            let name = &request.node.name;
            ensure!(
                fleet.listed(name).is_some() || !folder.has_known(name, &fleet)?,
                "cannot enrol {}: an ephemeral host has had the name {name}; initialize this node under another",
                path.display()
            );
            closing::take_over(folder, fleet.host(name).map(|host| host.pass.unchecked()), roster, terms, &closing)?;
            let closed = close_earlier_generation(folder, &file, roster, recover.then_some(&closing));
            let admitted = closed.and_then(|()| admit(&file, collateral.as_deref(), roster, &folder.0));
            let context = || format!("cannot enrol {}", path.display());
            let admitted = admitted.with_context(context)?;
            if admitted.is_some() {
                let ephemeral = fleet.active_nodes().filter(|node| fleet.is_ephemeral(&node.name));
                addresses::ensure_free(name, &request.addresses, roster.nodes.iter().chain(ephemeral), |_| true)
                    .with_context(context)?;
                terms.iter_mut().for_each(|terms| _ = terms.delegated.taken_over.remove(name));
            }
            keyring::check_first_epoch(file.epoch, terms.as_ref()).with_context(context)?;
            news.extend(admitted.as_ref().map(|_| file.request.unchecked().node.to_string()));
            first_epochs.extend(admitted.as_ref().map(|(name, _)| (name.clone(), file.epoch)));
            admitted_files.extend(admitted.is_some().then_some(file));
            added.extend(admitted);
        }
        news.extend(new_parties);
        placement::admit(&admitted_files, roster, terms)
    })?;
    let Some(signed) = changed else {
        note("Already enrolled; nothing changed.");
        return Ok(());
    };
    let enrolled = if news.is_empty() { String::new() } else { format!("Enrolled {}. ", list(news, 20)) };
    note(format_args!("{enrolled}The roster is at version {}.", signed.fleet.roster().version));
    for PartyFile { request, knows_lots } in readers() {
        keyring::tell_of_reader(&signed.fleet, &request.unchecked().name, &request.unchecked().key, *knows_lots);
    }
    keyring::warn_of_old_fleet_files(&signed.fleet, &first_epochs);
    for (name, backend) in
        added.iter().filter(|(_, backend)| matches!(backend, Backend::SgxDebug | Backend::SgxSimulation))
    {
        note(format_args!("{name} is listed as {}, which protects no more than software.", backend.name()));
    }
    if collateral.is_some() && added.iter().all(|(_, backend)| *backend != Backend::Sgx) {
        note("None of them has a quote, so the collateral was not verified.");
    }
    warn_of_shortfalls(&signed.fleet);
    placement::warn_of_first_comers(&signed.fleet);
    keyring::warn_of_plain_nodes(&signed.fleet);
    Ok(())
}

fn close_earlier_generation(
    folder: &Folder,
    file: &EnrolFile,
    roster: &mut Roster,
    closing: Option<&Closing>,
) -> Result<()> {
    let new = &file.request.unchecked().node;
    let Some(node) = roster.node_mut(&new.name).ok().filter(|node| node.id().generation + 1 == new.generation) else {
        return Ok(());
    };
    let id = node.id();
    // Even if the log is closed already, or an intruder could undo a revocation by way of a routine enrolment.
    let closing =
        closing.with_context(|| format!("it would replace the keys of {id}; if you mean that, add --recover"))?;
    let Some(latest) = node.generations.last_mut() else { return Ok(()) };
    let last = latest.closed.map_or_else(|| closing::last_block(folder, &id, file.previous(), closing), Ok)?;
    latest.closed = Some(last);
    if let Some(excluded) = file.previous().and_then(|header| Span::new(last.number + 1, header.unchecked().number)) {
        note(format_args!(
            "The disk of {id} has block {excluded}, past the end of its closed log. Their records count in neither \
             generation; if the host's own logs still have them, seal those with `custos-node feed`."
        ));
    }
    Ok(())
}

fn read_collateral(path: &Path) -> Result<String> {
    let read = text::read(path).and_then(|json| Ok(check_collateral(&json).map(|()| json)?));
    read.with_context(|| format!("cannot use {} as --collateral", path.display()))
}

/// Gives the node's name and back end if it is new.
fn admit(
    file: &EnrolFile,
    collateral: Option<&str>,
    roster: &mut Roster,
    dir: &Path,
) -> Result<Option<(Name, Backend)>> {
    let (request, quote, now, mut checked) = (file.request.unchecked(), file.quote()?, custos_host::now(), None);
    let admission = roster.admit(&file.request, now, |policy| {
        let quote = quote.ok_or(Error::Invalid("it claims the sgx back end, but has no quote".into()))?;
        let collateral = collateral.ok_or(Error::Invalid("checking its quote needs --collateral".into()))?;
        let attestation = checked.insert(Attestation::new(quote, collateral.into()));
        attestation.check_for(request, policy, now).map(|_| attestation.digest())
    })?;
    // Before the roster that names it. If the roster is not signed after all, the file does no harm.
    if let Some(attestation) = checked {
        let path = attestation_path(dir, &attestation.digest());
        path.parent().map(files::create_private_dir).transpose()?;
        files::replace(&path, &encode(&attestation), files::PRIVATE)?;
    }
    Ok((admission == Admission::Added).then(|| (request.node.name.clone(), request.backend)))
}
