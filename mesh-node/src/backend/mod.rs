//! Where a node's enclave core runs. The choice is made once, at `init`, and nothing ever falls back to another.

pub(crate) mod machine_id;
pub(crate) mod registers;
pub(crate) mod sealing_key;
pub(crate) mod software;
pub(crate) mod traces;
mod vault;

use std::sync::LazyLock;

use anyhow::{Context, Result};
use clap::ValueEnum;
use custos_enclave::{Created, Gate, Identity, Refusal, Reply, Request};
use custos_host::cli::text;
use custos_host::fleet::key_file;
use custos_host::os::files;

use self::sealing_key::SealingKey;
pub(crate) use self::vault::Vault;
use crate::config::folder::Folder;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    /// Keys in the node's process. It protects committed blocks
    Software,
    /// Keys in an SGX enclave. It protects every record that has reached the enclave
    Sgx,
}

/// An enclave that has made nothing yet.
pub(crate) enum Maker {
    /// With the sealing key, if a credential gives it.
    Software(Option<SealingKey>),
    Sgx(Box<dyn Gate + Send>),
}

impl Kind {
    pub(crate) fn of(folder: &Folder) -> Result<Self> {
        let path = folder.backend();
        Self::from_str(text::read(&path)?.trim(), true)
            .ok()
            .with_context(|| format!("{} names no back end that this release knows", path.display()))
    }

    pub(crate) fn of_backend(backend: custos_evidence::roster::Backend) -> Self {
        if backend == custos_evidence::roster::Backend::Software { Self::Software } else { Self::Sgx }
    }

    /// Fails for want of SGX before anything is written.
    pub(crate) fn prepare(self) -> Result<Maker> {
        custos_host::os::process::forbid_core_dumps();
        Ok(match self {
            Self::Software => Maker::Software(sealing_key::from_credential()?),
            Self::Sgx => Maker::Sgx(sgx::load()?),
        })
    }
}

impl Maker {
    /// Makes the node's keys, and a quote for them if the enclave is a real one.
    pub(crate) fn create(self, folder: &Folder, identity: Identity) -> Result<(Created, Option<Vec<u8>>)> {
        let (name, made) = match self {
            Self::Software(given) => {
                let key = given.map_or_else(|| key_file::read_or_create_secret(&folder.sealing_key()), Ok)?;
                ("software\n", (Vault::new(&key)?.create(identity, None)?, None))
            }
            Self::Sgx(mut enclave) => ("sgx\n", sgx::create(enclave.as_mut(), identity)?),
        };
        files::replace(&folder.backend(), name.as_bytes(), files::PRIVATE).map(|()| made)
    }
}

/// The release, and the enclave that this build holds.
pub(crate) static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} with {}", env!("CARGO_PKG_VERSION"), sgx::EMBEDDED));

pub(crate) fn load(folder: &Folder) -> Result<Box<dyn Gate + Send>> {
    Ok(match Kind::of(folder)? {
        Kind::Software => Box::new(Vault::new(&*sealing_key::load(folder)?)?),
        Kind::Sgx => {
            Box::new(RestartsIfLost(sgx::load().with_context(|| format!("{} holds an sgx node", folder.0.display()))?))
        }
    })
}

/// Suspending a host destroys its enclaves. For the log that is a crash, and the one way to recover from a crash is to
/// start again, so the daemon does that itself and needs no supervisor.
struct RestartsIfLost(Box<dyn Gate + Send>);

impl Gate for RestartsIfLost {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        match self.0.call(request) {
            Err(Refusal::Lost) => {
                tracing::warn!(
                    "the enclave is gone, as after a suspend; starting again, which counts as an unclean restart"
                );
                std::thread::sleep(std::time::Duration::from_secs(1));
                tracing::error!("cannot start again: {}", custos_host::os::process::execute_anew());
                std::process::exit(2)
            }
            // Unlike a suspend, this would most likely happen again.
            Err(Refusal::Crashed) => {
                tracing::error!(
                    "the enclave crashed, so this node cannot go on; is the roster too large for its heap?"
                );
                std::process::exit(2)
            }
            result => result,
        }
    }
}

#[cfg(feature = "sgx")]
mod sgx {
    use custos_evidence::attestation;
    use custos_evidence::roster::Backend;
    use custos_sgx_loader::QuotingEnclave;
    pub(super) use custos_sgx_loader::{EMBEDDED, load_embedded as load};

    use super::{Created, Gate, Identity, Result};

    /// Nobody would believe a quote of a debug enclave, and a simulated one has none.
    pub(super) fn create(enclave: &mut dyn Gate, identity: Identity) -> Result<(Created, Option<Vec<u8>>)> {
        if enclave.backend()? != Backend::Sgx {
            return Ok((enclave.create(identity, None)?, None));
        }
        let quoting = QuotingEnclave::open()?;
        let created = enclave.create(identity, Some(serde_bytes::Bytes::new(&quoting.target()?)))?;
        let quote = quoting.quote(created.report.as_deref().map_or(&[], Vec::as_slice))?;
        // The enclave reports only once, so these keys could never get a better quote.
        attestation::check_certificate_chain(&quote)?;
        Ok((created, Some(quote)))
    }
}

#[cfg(not(feature = "sgx"))]
mod sgx {
    use super::{Created, Gate, Identity, Result};

    pub(super) const EMBEDDED: &str = "no SGX enclave";
    const MISSING: &str = "this custos-node was built without SGX support; run `cargo xtask enclave`, and build it \
                           with `--features sgx`";

    pub(super) fn load() -> Result<Box<dyn Gate + Send>> {
        anyhow::bail!(MISSING)
    }

    pub(super) fn create(_: &mut dyn Gate, _: Identity) -> Result<(Created, Option<Vec<u8>>)> {
        anyhow::bail!(MISSING)
    }
}
