//! The certificates, which are read again whenever their files change.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use custos_host::cli::text;
use custos_web::tls::{provider, read_certificates};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::sync::watch;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct TlsFiles {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) client_authorities: Option<PathBuf>,
    pub(crate) is_client_optional: bool,
}

impl TlsFiles {
    pub(crate) fn load(&self) -> Result<Arc<ServerConfig>> {
        let config = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let config = match &self.client_authorities {
            None => config.with_no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                read_certificates(path)?.into_iter().try_for_each(|authority| roots.add(authority))?;
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
                config.with_client_cert_verifier(
                    if self.is_client_optional { verifier.allow_unauthenticated() } else { verifier }.build()?,
                )
            }
        };
        let key = text::read(&self.key).context("`key` must name a PEM file")?;
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
        let key = key.with_context(|| {
            format!("{} has no private key; give a PEM file with no passphrase", self.key.display())
        })?;
        let chain = read_certificates(&self.certificate).context("`certificate` must name a PEM file")?;
        let mut config = config.with_single_cert(chain, key).with_context(|| {
            format!(
                "{} must have the key of the first certificate in {}",
                self.key.display(),
                self.certificate.display()
            )
        })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config.into())
    }

    /// While the files are not valid, as between the writing of two of them, the last that were stay in use.
    pub(super) fn follow(self) -> Result<watch::Receiver<Arc<ServerConfig>>> {
        let mut seen = self.times_of_change();
        let (latest, receiver) = watch::channel(self.load()?);
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(LOOK_INTERVAL);
                if std::mem::replace(&mut seen, self.times_of_change()) == seen {
                    continue;
                }
                match self.load().map(|config| latest.send_replace(config)) {
                    Ok(_) => tracing::info!("read the certificates again"),
                    Err(error) => tracing::warn!("keeping the certificates as they were: {error:#}"),
                }
            }
        });
        Ok(receiver)
    }

    fn times_of_change(&self) -> Vec<Option<SystemTime>> {
        let paths = [&self.certificate, &self.key].into_iter().chain(&self.client_authorities);
        paths.map(|path| path.metadata().and_then(|file| file.modified()).ok()).collect()
    }
}
