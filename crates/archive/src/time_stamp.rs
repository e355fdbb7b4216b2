//! RFC 3161 time stamps. A reply is checked to be for our digest; its signature is left to `openssl ts -verify`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::Digest;
use custos_web::Tls;
use der::asn1::{AnyRef, Null, ObjectIdentifier, OctetStringRef};
use der::{Decode, Encode, Reader, Sequence, SliceReader, Tag, Tagged};
use ureq::Agent;
use ureq::http::Uri;

const SHA_256: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1");
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 1 << 20;

pub struct Authority {
    url: Uri,
    agent: Agent,
}

pub struct Stamp {
    pub digest: Digest,
    /// As the authority wrote it, such as `20260304153000Z`.
    pub time: String,
    nonce: Option<u64>,
}

#[derive(Sequence)]
struct Request<'a> {
    version: u8,
    imprint: Imprint<'a>,
    nonce: u64,
    wants_certificate: bool,
}

#[derive(Sequence)]
struct Imprint<'a> {
    algorithm: Algorithm,
    digest: &'a OctetStringRef,
}

#[derive(Sequence)]
struct Algorithm {
    id: ObjectIdentifier,
    parameters: Option<Null>,
}

impl Authority {
    pub fn new(url: Uri, tls: &Tls) -> Self {
        Self { agent: custos_web::agent(&url, tls, PATIENCE), url }
    }

    /// Gives the whole reply, which is what a `.tsr` file holds.
    pub fn stamp(&self, digest: &Digest) -> Result<Vec<u8>> {
        let nonce = u64::from_le_bytes(custos_host::random()?);
        let algorithm = Algorithm { id: SHA_256, parameters: Some(Null) };
        let imprint = Imprint { algorithm, digest: OctetStringRef::new(&digest.0)? };
        let request = Request { version: 1, imprint, nonce, wants_certificate: true }.to_der()?;
        let sent = self.agent.post(&self.url).content_type("application/timestamp-query").send(&request);
        let mut answer = sent.map_err(|error| custos_web::explain("the time-stamp authority", &error))?;
        ensure!(answer.status().is_success(), "the time-stamp authority answered {}", answer.status());
        let reply = answer.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec()?;
        let stamp = read(&reply)?;
        ensure!(stamp.digest == *digest && stamp.nonce == Some(nonce), "the authority has stamped something else");
        Ok(reply)
    }
}

pub fn read(reply: &[u8]) -> Result<Stamp> {
    let stamp = || {
        let response = AnyRef::from_der(reply).ok()?;
        // 0 is granted, and 1 granted with changes.
        nth(nth(response, 0)?, 0)?.decode_as::<u8>().ok().filter(|status| *status <= 1)?;
        let signed_data = nth(nth(nth(response, 1)?, 1)?, 0)?;
        let info = AnyRef::from_der(nth(nth(nth(signed_data, 2)?, 1)?, 0)?.value()).ok()?;
        let imprint = nth(info, 2)?.decode_as::<Imprint<'_>>().ok().filter(|it| it.algorithm.id == SHA_256)?;
        let time = nth(info, 4).filter(|time| time.tag() == Tag::GeneralizedTime)?;
        Some(Stamp {
            digest: Digest(imprint.digest.as_bytes().try_into().ok()?),
            time: str::from_utf8(time.value()).ok()?.into(),
            nonce: (5..8).filter_map(|place| nth(info, place)).find_map(|field| field.decode_as().ok()),
        })
    };
    stamp().context("that is no time stamp over SHA-256; the authority may have refused, or the address be wrong")
}

/// A field of a constructed value.
fn nth(outer: AnyRef<'_>, place: usize) -> Option<AnyRef<'_>> {
    let mut fields = SliceReader::new(outer.value()).ok()?;
    std::iter::from_fn(|| fields.decode().ok()).nth(place)
}
