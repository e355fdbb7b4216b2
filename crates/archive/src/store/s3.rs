//! An archive in an S3 bucket. It talks only to the endpoint that it is given, with the keys that it is given.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use custos_host::cli::terminal::{self, one_line};
use custos_web::Tls;
use md5::{Digest as _, Md5};
use rusty_s3::{Credentials, Method, UrlStyle};
use ureq::Agent;
use ureq::http::{self, HeaderMap, StatusCode, Uri};

use super::{Listed, Objects, Written};
use crate::format::MAX_OBJECT_BYTES;

/// A pack then needs about 1 Mbit/s.
const PATIENCE: Duration = Duration::from_secs(600);
const PAUSES_BEFORE_RETRIES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(4)];

pub struct S3Settings {
    pub endpoint: Uri,
    pub region: String,
    pub key: String,
    pub secret: String,
    pub session_token: Option<String>,
    pub tls: Tls,
    /// In compliance mode. Without it, the bucket's default holds.
    pub lock_for: Option<Duration>,
}

pub(super) struct Bucket {
    agent: Agent,
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    prefix: String,
    lock_for: Option<Duration>,
}

/// Signing needs the query and the headers in order.
#[derive(Default)]
struct Request<'a> {
    /// `None` for the bucket itself.
    key: Option<&'a str>,
    query: BTreeMap<&'static str, String>,
    headers: BTreeMap<&'static str, String>,
    body: &'a [u8],
}

struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Bucket {
    pub(super) fn new(name: &str, prefix: &str, settings: S3Settings) -> Result<Self> {
        let S3Settings { endpoint, region, key, secret, session_token, tls, lock_for } = settings;
        // Without the last slash, the bucket's name would take the place of the end of the path.
        let url = format!("{}/", endpoint.to_string().trim_end_matches('/')).parse()?;
        Ok(Self {
            agent: custos_web::agent(&endpoint, &tls, PATIENCE),
            bucket: rusty_s3::Bucket::new(url, UrlStyle::Path, name.to_owned(), region)?,
            credentials: match session_token {
                Some(token) => Credentials::new_with_token(key, secret, token),
                None => Credentials::new(key, secret),
            },
            prefix: prefix.into(),
            lock_for,
        })
    }

    fn send(&self, method: Method, request: &Request<'_>) -> Result<Answer> {
        for pause in PAUSES_BEFORE_RETRIES {
            match self.send_once(method, request) {
                Ok(answer) if !answer.may_pass() => return Ok(answer),
                _ => std::thread::sleep(pause),
            }
        }
        self.send_once(method, request)
    }

    fn send_once(&self, method: Method, Request { key, query, headers, body }: &Request<'_>) -> Result<Answer> {
        let url =
            key.map_or(self.bucket.base_url().clone(), |key| self.bucket.object_url(&format!("{}{key}", self.prefix)));
        let url = rusty_s3::signing::sign(
            &jiff::Timestamp::now(),
            method,
            url,
            self.credentials.key(),
            self.credentials.secret(),
            self.credentials.token(),
            self.bucket.region(),
            PATIENCE.as_secs(),
            query.iter().map(|(name, value)| (*name, value.as_str())),
            headers.iter().map(|(name, value)| (*name, value.as_str())),
        );
        let request = http::Request::builder().method(method.to_str()).uri(url.as_str());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let sent = match method {
            Method::Put => self.agent.run(request.body(*body)?),
            _ => self.agent.run(request.body(())?),
        };
        let (head, body) = sent.map_err(|error| custos_web::explain("the S3 server", &error))?.into_parts();
        let mut answer = Answer { status: head.status, headers: head.headers, body: Vec::new() };
        let read = body.into_reader().take(MAX_OBJECT_BYTES).read_to_end(&mut answer.body);
        read.map(|_| answer).context("the S3 server's answer broke off")
    }
}

impl Objects for Bucket {
    fn put(&self, key: &str, contents: &[u8], may_cover: bool) -> Result<Option<Written>> {
        let mut request = Request { key: Some(key), body: contents, ..Request::default() };
        // Object Lock demands it.
        request.headers.insert("content-md5", base64::engine::general_purpose::STANDARD.encode(Md5::digest(contents)));
        if !may_cover {
            // A lock does not stop an overwrite. It only keeps the older version.
            request.headers.insert("if-none-match", "*".into());
        }
        if let Some(term) = self.lock_for {
            request.headers.insert("x-amz-object-lock-mode", "COMPLIANCE".into());
            request
                .headers
                .insert("x-amz-object-lock-retain-until-date", terminal::time(custos_host::now().plus(term)));
        }
        let answer = self.send(Method::Put, &request)?;
        match answer.status {
            StatusCode::PRECONDITION_FAILED => Ok(None),
            StatusCode::OK => Ok(Some(Written { version: answer.header("x-amz-version-id") })),
            _ => Err(answer.refusal(&format!("write {key}"))),
        }
    }

    fn get(&self, key: &str, version: Option<&str>, part: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let mut request = Request { key: Some(key), ..Request::default() };
        request.query.extend(version.map(|version| ("versionId", version.into())));
        request
            .headers
            .extend(part.map(|part| ("range", format!("bytes={}-{}", part.start, part.end.saturating_sub(1)))));
        let answer = self.send(Method::Get, &request)?;
        match answer.status {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(Some(answer.body)),
            // The object has been cut short.
            StatusCode::RANGE_NOT_SATISFIABLE => Ok(Some(Vec::new())),
            StatusCode::NOT_FOUND if answer.field("Code") != "NoSuchBucket" => Ok(None),
            // Another server's ids have another form.
            StatusCode::BAD_REQUEST if version.is_some() && answer.field("Code") == "InvalidArgument" => Ok(None),
            _ => Err(answer.refusal(&format!("read {key}"))),
        }
    }

    fn list(&self, prefix: &str, visit: &mut dyn FnMut(Listed)) -> Result<()> {
        let query = [("prefix", format!("{}{prefix}", self.prefix)), ("versions", String::new())].into();
        let mut request = Request { query, ..Request::default() };
        loop {
            let answer = self.send(Method::Get, &request)?;
            let document = answer.xml().filter(|it| it.root_element().has_tag_name("ListVersionsResult"));
            let document = document.ok_or_else(|| answer.refusal("list the versions of its objects"))?;
            let page = document.root_element();
            let mut entries = Vec::from_iter(
                page.children().filter(|it| it.has_tag_name("Version") || it.has_tag_name("DeleteMarker")),
            );
            // Some servers list all delete markers after all versions.
            entries.sort_by_key(|entry| child_text(*entry, "IsLatest") != Some("true"));
            for entry in entries {
                let Some(key) = child_text(entry, "Key").and_then(|key| key.strip_prefix(&self.prefix)) else {
                    continue;
                };
                let version = child_text(entry, "VersionId").map(Into::into);
                visit(Listed { key: key.into(), version, is_delete_marker: entry.has_tag_name("DeleteMarker") });
            }
            if child_text(page, "IsTruncated") != Some("true") {
                return Ok(());
            }
            let before = request.query.clone();
            for (name, tag) in [("key-marker", "NextKeyMarker"), ("version-id-marker", "NextVersionIdMarker")] {
                request.query.remove(name);
                request.query.extend(child_text(page, tag).map(|marker| (name, marker.into())));
            }
            anyhow::ensure!(request.query != before, "the S3 server gives the same page of its list again and again");
        }
    }

    fn is_locked(&self, key: &str) -> Option<bool> {
        let answer = self.send(Method::Head, &Request { key: Some(key), ..Request::default() }).ok()?;
        answer.status.is_success().then(|| answer.header("x-amz-object-lock-mode").is_some())
    }
}

impl Answer {
    /// Whether the same request may do better in a moment.
    fn may_pass(&self) -> bool {
        self.status.is_server_error() || matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::CONFLICT)
    }

    fn header(&self, name: &str) -> Option<String> {
        Some(self.headers.get(name)?.to_str().ok()?.into())
    }

    fn xml(&self) -> Option<roxmltree::Document<'_>> {
        roxmltree::Document::parse(str::from_utf8(&self.body).ok()?).ok()
    }

    fn field(&self, tag: &str) -> String {
        let text = self.xml().and_then(|document| Some(one_line(child_text(document.root_element(), tag)?)));
        text.unwrap_or_default().chars().take(300).collect()
    }

    fn refusal(&self, what: &str) -> anyhow::Error {
        let (code, message) = (self.field("Code"), self.field("Message"));
        let cure = match code.as_str() {
            "NoSuchBucket" => "Make the bucket first, with Object Lock",
            "InvalidAccessKeyId" | "SignatureDoesNotMatch" => "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            "AccessDenied" => "Check this host's clock, and that the key has the rights that archiving.md lists",
            "InvalidRequest" if message.contains("Lock") => "--lock-for needs a bucket with Object Lock",
            _ => "Check --endpoint and --region",
        };
        anyhow!("the S3 server would not {what}: {} {code}: {}. {cure}", self.status, message.trim_end_matches('.'))
    }
}

fn child_text<'a>(parent: roxmltree::Node<'a, '_>, tag: &str) -> Option<&'a str> {
    parent.children().find(|child| child.has_tag_name(tag))?.text()
}
