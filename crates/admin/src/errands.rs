//! What the collector asks of the nodes on the report's behalf.

use std::sync::Arc;

use anyhow::{Context, Result};
use custos_evidence::block::{MAX_BLOCK_BYTES, VerifiedBlock};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::is_tampering;
use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::retention::Expiry;
use custos_evidence::{Fleet, NodeId, Signed, Span};
use custos_net::{Error, Link};
use custos_protocol::timing;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, Page, Request};
use custos_report::{SpotCheck, SpotCheckResult};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::collector::Collector;

impl Collector {
    pub(crate) async fn hand_on(self: Arc<Self>, to: NodeId, expiry: Box<Expiry>) -> Result<()> {
        let (roster, request) = (self.roster()?, Request::KeepExpiry(expiry));
        let (node, wait) =
            (roster.fleet.active(&to).context("it has left")?, roster.fleet.parameters(&to.name).timeout());
        Ok(self.net.ask::<()>(node.into(), &request, MAX_MESSAGE_BYTES, wait).await.map(drop)?)
    }

    pub(crate) async fn probe(self: Arc<Self>, id: NodeId) -> Result<()> {
        let _turn = self.probes.acquire().await?;
        let (roster, nonce) = (self.roster()?, custos_host::random()?);
        let (node, wait) =
            (roster.fleet.active(&id).context("it has left")?, roster.fleet.parameters(&id.name).timeout());
        let answer = self
            .net
            .ask(node.into(), &Request::Head { nonce }, MAX_MESSAGE_BYTES, wait)
            .await
            .ok()
            .map(|(head, _)| head);
        self.update(move |report, fleet, now| report.handle_probe(&id, &nonce, answer, fleet, now)).await
    }

    pub(crate) async fn spot_check(self: Arc<Self>, check: SpotCheck) -> Result<()> {
        let _turn = self.spot_checks.acquire().await?;
        let (roster, asked) = (self.roster()?, Span::single(check.block).context("there is no block 0")?);
        let result = match self.request_block(&check, asked, &roster.fleet).await {
            Ok(Ok(bytes)) => {
                let origin = check.origin.clone();
                let verify = move || {
                    VerifiedBlock::verify(&bytes, &origin, asked.first(), &roster.fleet, &mut ChainCache::default())
                };
                match tokio::task::spawn_blocking(verify).await? {
                    Ok(block) => SpotCheckResult::Good(Box::new(block.signed_header().clone())),
                    Err(error) if is_tampering(&error) => SpotCheckResult::Absent(asked),
                    Err(_) => SpotCheckResult::Unreachable,
                }
            }
            Ok(Err(lack)) if roster.fleet.roster().retention.terms.is_empty() => SpotCheckResult::Absent(lack),
            Ok(Err(lack)) => {
                match self.ask_holder(&check, &Request::Expiry { origin: check.origin.clone() }, &roster.fleet).await {
                    Ok((Some(expiry), _)) => SpotCheckResult::Expired(lack, expiry),
                    Ok((None, _)) => SpotCheckResult::Absent(lack),
                    Err(_) => SpotCheckResult::Refused,
                }
            }
            Err(Error::Denied(_) | Error::Malformed | Error::TooLarge { .. }) => SpotCheckResult::Refused,
            Err(_) => SpotCheckResult::Unreachable,
        };
        self.update(move |report, fleet, now| report.handle_spot_check(check, result, fleet, now)).await
    }

    pub(crate) async fn repair(self: Arc<Self>, repair: Repair) -> Result<()> {
        let roster = self.roster()?;
        let order = RepairOrder { fleet: *roster.fleet.id(), collector: self.key.public(), repair: repair.clone() };
        let (request, wait) =
            (Request::Repair(Signed::new(order, &self.key)), roster.fleet.parameters(&repair.to.name).timeout());
        let done = async {
            let holder = roster.fleet.active(&repair.to).ok_or(Error::Closed)?;
            let ((), mut link) = self.net.ask(holder.into(), &request, MAX_MESSAGE_BYTES, wait).await?;
            link.receive(MAX_MESSAGE_BYTES, timing::WORK * 4).await
        };
        let notes = done
            .await
            .inspect_err(|error| log::debug!("{} did not copy blocks of {}: {error}", repair.to, repair.origin));
        self.update(move |report, fleet, now| report.handle_repair(&repair, notes.unwrap_or_default(), fleet, now))
            .await
    }

    /// The block, or the run that the holder says it lacks.
    async fn request_block(
        &self,
        check: &SpotCheck,
        asked: Span,
        fleet: &Fleet,
    ) -> Result<Result<Vec<u8>, Span>, Error> {
        let request = Request::Blocks { origin: check.origin.clone(), blocks: asked };
        let wait = fleet.parameters(&check.holder.name).timeout();
        match self.ask_holder::<Page>(check, &request, fleet).await? {
            (page @ Page { count: 0, .. }, _) => Ok(Err(page.lack_from(check.block).unwrap_or(asked))),
            (_, mut link) => link.receive_bytes(MAX_BLOCK_BYTES, wait).await.map(Ok),
        }
    }

    async fn ask_holder<T: Serialize + DeserializeOwned>(
        &self,
        check: &SpotCheck,
        request: &Request,
        fleet: &Fleet,
    ) -> Result<(T, Link), Error> {
        let holder = fleet.active(&check.holder).ok_or(Error::Closed)?;
        self.net.ask(holder.into(), request, MAX_MESSAGE_BYTES, fleet.parameters(&holder.name).timeout()).await
    }
}
