//! Whom to trust, and which certificate to show.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use custos_host::cli::text;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

/// By default it trusts the CAs that this host trusts, and shows no certificate.
#[derive(Default)]
pub struct Tls {
    authorities: Option<Vec<CertificateDer<'static>>>,
    identity: Option<Identity>,
}

struct Identity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// The same key, in the HTTP client's own type.
    key_for_http: PrivateKey<'static>,
}

impl Tls {
    /// All are PEM files. `identity` is a certificate and its key.
    pub fn read(authorities: Option<&Path>, identity: Option<(&Path, &Path)>) -> Result<Self> {
        let tls = Self {
            authorities: authorities.map(read_certificates).transpose()?,
            identity: identity.map(|(certificate, key)| Identity::read(certificate, key)).transpose()?,
        };
        if tls.identity.is_some() {
            tls.for_streams().context("cannot use the client certificate; is that key its own?")?;
        }
        Ok(tls)
    }

    pub fn for_streams(&self) -> Result<Arc<ClientConfig>> {
        let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let config = match &self.authorities {
            Some(authorities) => {
                let mut roots = RootCertStore::empty();
                authorities.iter().try_for_each(|authority| roots.add(authority.clone()))?;
                config.with_root_certificates(roots)
            }
            None => config.with_platform_verifier()?,
        };
        Ok(Arc::new(match &self.identity {
            Some(Identity { chain, key, .. }) => config.with_client_auth_cert(chain.clone(), key.clone_key())?,
            None => config.with_no_client_auth(),
        }))
    }

    pub(crate) fn for_http(&self) -> TlsConfig {
        let convert = |all: &[CertificateDer<'_>]| {
            Vec::from_iter(all.iter().map(|certificate| Certificate::from_der(certificate).to_owned()))
        };
        let roots = self.authorities.as_deref().map(|all| RootCerts::new_with_certs(&convert(all)));
        let identity = self
            .identity
            .as_ref()
            .map(|it| ClientCert::new_with_certs(&convert(&it.chain), it.key_for_http.to_owned()));
        let config = TlsConfig::builder().root_certs(roots.unwrap_or(RootCerts::PlatformVerifier));
        config.client_cert(identity).unversioned_rustls_crypto_provider(provider()).build()
    }
}

impl Identity {
    fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let pem = text::read(key)?;
        let lacks_key = || format!("{} has no private key; give a PEM file with no passphrase", key.display());
        Ok(Self {
            chain: read_certificates(certificate)?,
            key: PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok().with_context(lacks_key)?,
            key_for_http: PrivateKey::from_pem(pem.as_bytes()).ok().with_context(lacks_key)?,
        })
    }
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text::read(path)?.as_bytes()).collect();
    let certificates = certificates.unwrap_or_default();
    ensure!(!certificates.is_empty(), "{} has no certificate; give a PEM file", path.display());
    Ok(certificates)
}

#[allow(deprecated, reason = "the other provider adds a second, large C library for post-quantum key exchange")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
