//! The task that carries out a machine's operations on one stream, in order.

use std::time::Duration;

use custos_protocol::machine::{self, Received, StreamOp};
use custos_protocol::wire::Request;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Error, Link, Net};

/// Takes the result of each operation that has one.
pub(crate) trait Report: Fn(Result<Received, Error>) + Send + Sync + 'static {}

impl<F: Fn(Result<Received, Error>) + Send + Sync + 'static> Report for F {}

pub(crate) struct Question {
    pub(crate) purpose: &'static str,
    pub(crate) peer: machine::Peer,
    pub(crate) request: Box<Request>,
    pub(crate) limit: usize,
    pub(crate) wait: Duration,
}

pub(crate) async fn ask_and_carry(
    net: Net,
    Question { purpose, peer, request, limit, wait }: Question,
    operations: UnboundedReceiver<StreamOp>,
    report: impl Report,
) {
    match net.ask_for_bytes((&peer).into(), &request, limit, wait).await {
        Ok((reply, link)) => {
            report(Ok(Received::Frame(reply)));
            let bytes = carry(link, operations, report).await;
            tracing::debug!("{bytes} bytes went both ways for {purpose}");
        }
        Err(error) => report(Err(error)),
    }
}

/// It ends when the machine has closed the stream, and all that came before has been carried out. Gives its bytes.
pub(crate) async fn carry(mut link: Link, mut operations: UnboundedReceiver<StreamOp>, report: impl Report) -> usize {
    let mut broken = None::<Error>;
    while let Some(operation) = operations.recv().await {
        match (operation, &broken) {
            (StreamOp::PassOn | StreamOp::Close, _) | (StreamOp::Reply(_) | StreamOp::Send(_), Some(_)) => {}
            (_, Some(error)) => report(Err(error.clone())),
            (StreamOp::Reply(reply), None) => broken = link.reply_with_bytes(reply).await.err(),
            (StreamOp::Send(frame), None) => broken = link.send_bytes(&frame).await.err(),
            (StreamOp::Flush, None) => report(Ok(Received::Nothing)),
            (StreamOp::Receive { limit, wait }, None) => {
                report(link.receive_bytes(limit, wait).await.map(Received::Frame))
            }
            (StreamOp::ReceiveSize { limit, wait }, None) => {
                report(link.receive_size(limit, wait).await.map(Received::Size))
            }
            (StreamOp::ReceiveContents { size }, None) => {
                report(link.receive_contents(size).await.map(Received::Frame))
            }
            (StreamOp::Finish { wait }, None) => {
                link.close(wait).await;
                report(Ok(Received::Nothing));
                break;
            }
        }
    }
    link.bytes()
}
