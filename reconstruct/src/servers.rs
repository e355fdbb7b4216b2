//! The flags for reaching other people's servers.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_archive::{Address, S3Settings, Store};
use custos_web::Tls;
use ureq::http::Uri;

#[derive(clap::Args)]
pub(crate) struct TlsOptions {
    /// Trust only the CAs in this PEM file [default: those that this host trusts]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Show the server this certificate
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct S3Options {
    /// The S3 server, such as https://s3.eu-west-1.amazonaws.com [default: $AWS_ENDPOINT_URL]. The keys are
    /// $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "URL", value_parser = custos_web::parse_url)]
    endpoint: Option<Uri>,
    /// The bucket's region [default: $AWS_REGION, or else us-east-1]
    #[arg(long)]
    region: Option<String>,
    #[command(flatten)]
    pub(crate) tls: TlsOptions,
}

impl TlsOptions {
    pub(crate) fn read(&self) -> Result<Tls> {
        Tls::read(self.ca.as_deref(), self.client_cert.as_deref().zip(self.client_key.as_deref()))
    }

    pub(crate) fn is_given(&self) -> bool {
        self.ca.is_some() || self.client_cert.is_some()
    }
}

impl S3Options {
    pub(crate) fn open(&self, address: &Address, lock_for: Option<Duration>) -> Result<Store> {
        Store::open(address.clone(), || {
            let required = |name| variable(name).with_context(|| format!("{address} needs {name} in the environment"));
            let endpoint = match &self.endpoint {
                Some(endpoint) => endpoint.clone(),
                None => {
                    let url = variable("AWS_ENDPOINT_URL")
                        .with_context(|| format!("name the server of {address} with --endpoint"))?;
                    custos_web::parse_url(&url).context("cannot use AWS_ENDPOINT_URL")?
                }
            };
            Ok(S3Settings {
                endpoint,
                region: self.region.clone().or_else(|| variable("AWS_REGION")).unwrap_or("us-east-1".into()),
                key: required("AWS_ACCESS_KEY_ID")?,
                secret: required("AWS_SECRET_ACCESS_KEY")?,
                session_token: variable("AWS_SESSION_TOKEN"),
                tls: self.tls.read()?,
                lock_for,
            })
        })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
