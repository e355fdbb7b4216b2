//! Asks an RFC 3161 service to sign a hash and the time.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_web::Tls;
use der::asn1::{AnyRef, Null, ObjectIdentifier, OctetStringRef};
use der::{Decode, Encode, Reader, Sequence, SliceReader, Tag, Tagged};
use sha2::{Digest, Sha256};
use ureq::http::Uri;

const SERVICE: &str = "the time-stamp service";
const SHA_256: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1");
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 1 << 20;
/// `granted` and `grantedWithMods`.
const GRANTED: [u32; 2] = [0, 1];

pub(super) struct Stamp {
    /// A `TimeStampResp`, as it came.
    pub(super) reply: Vec<u8>,
    pub(super) time: String,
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
    hash: &'a OctetStringRef,
}

#[derive(Sequence)]
struct Algorithm {
    id: ObjectIdentifier,
    parameters: Option<Null>,
}

pub(super) fn ask(url: &Uri, tls: &Tls, document: &[u8]) -> Result<Stamp> {
    let (hash, nonce) = (Sha256::digest(document), u64::from_be_bytes(custos_host::random()?));
    let imprint =
        Imprint { algorithm: Algorithm { id: SHA_256, parameters: Some(Null) }, hash: OctetStringRef::new(&hash)? };
    let request = Request { version: 1, imprint, nonce, wants_certificate: true }.to_der()?;
    let post = custos_web::agent(url, tls, PATIENCE).post(url).content_type("application/timestamp-query");
    let mut answer = post.send(&request[..]).map_err(|error| custos_web::explain(SERVICE, &error))?;
    ensure!(answer.status().is_success(), "{SERVICE} answered {}; check its address", answer.status());
    let reply = answer.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec().context("its answer broke off")?;
    let time = check(&reply, &hash, nonce)?;
    Ok(Stamp { reply, time })
}

/// Gives the stamp's time.
fn check(reply: &[u8], hash: &[u8], nonce: u64) -> Result<String> {
    let not_a_reply = || format!("{SERVICE} sent something that is no time stamp; check its address");
    let reply = AnyRef::from_der(reply).ok().with_context(not_a_reply)?;
    let status: u32 = descend(reply, &[0, 0]).and_then(|it| it.decode_as().ok()).with_context(not_a_reply)?;
    ensure!(GRANTED.contains(&status), "{SERVICE} refused, with the status {status}");
    // The token, its SignedData, what that signs, and the TSTInfo inside.
    let content = descend(reply, &[1, 1, 0, 2, 1, 0]).and_then(|it| AnyRef::from_der(it.value()).ok());
    let info = content.and_then(members).with_context(not_a_reply)?;
    let [_version, _policy, imprint, _serial, time, optional @ ..] = &info[..] else { anyhow::bail!(not_a_reply()) };
    let is_ours =
        imprint.decode_as::<Imprint<'_>>().is_ok_and(|it| it.algorithm.id == SHA_256 && it.hash.as_bytes() == hash);
    let echoed = optional.iter().find(|it| it.tag() == Tag::Integer).and_then(|it| it.decode_as::<u64>().ok());
    ensure!(is_ours && echoed == Some(nonce), "{SERVICE} stamped something else than it was asked to");
    // A fraction of a second may follow.
    let seconds = time.value().get(.."YYYYMMDDhhmmss".len()).with_context(not_a_reply)?;
    Ok(format!("{}Z", jiff::civil::DateTime::strptime("%Y%m%d%H%M%S", seconds).ok().with_context(not_a_reply)?))
}

/// `path` has the place of the member to take at each level.
fn descend<'a>(value: AnyRef<'a>, path: &[usize]) -> Option<AnyRef<'a>> {
    path.iter().try_fold(value, |value, place| members(value)?.get(*place).copied())
}

fn members(value: AnyRef<'_>) -> Option<Vec<AnyRef<'_>>> {
    let mut reader = SliceReader::new(value.value()).ok()?;
    std::iter::from_fn(|| (!reader.is_finished()).then(|| reader.decode().ok())).collect()
}
