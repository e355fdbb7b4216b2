//! A limit on incoming connections that have not finished their handshake.
//!
//! Past it the oldest is closed, and not the newest. A member's handshake takes moments, so idle connections cannot
//! keep it out.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use custos_host::os::descriptors;
use futures::future::BoxFuture;
use futures::{FutureExt, future};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::{Multiaddr, PeerId, Transport};
use parking_lot::Mutex;

type Connection = (PeerId, StreamMuxerBox);
type Upgrade = BoxFuture<'static, io::Result<Connection>>;

pub(crate) struct LimitedHandshakes {
    inner: Boxed<Connection>,
    /// Oldest first.
    pending: VecDeque<Weak<Mutex<Handshake>>>,
}

struct Handshake {
    /// It owns the socket. Its own task may not run for a while, so it is taken from here to close that at once.
    upgrade: Option<Upgrade>,
    waker: Waker,
}

impl LimitedHandshakes {
    pub(crate) fn new(inner: Boxed<Connection>) -> Self {
        Self { inner, pending: VecDeque::new() }
    }

    fn admit(&mut self, upgrade: Upgrade) -> Upgrade {
        self.pending.retain(|handshake| handshake.strong_count() > 0);
        if self.pending.len() >= descriptors::HANDSHAKES.size()
            && let Some(oldest) = self.pending.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let mut oldest = oldest.lock();
            oldest.upgrade = None;
            oldest.waker.wake_by_ref();
        }
        let handshake = Arc::new(Mutex::new(Handshake { upgrade: Some(upgrade), waker: Waker::noop().clone() }));
        self.pending.push_back(Arc::downgrade(&handshake));
        future::poll_fn(move |context| handshake.lock().poll(context)).boxed()
    }
}

impl Handshake {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Connection>> {
        self.waker.clone_from(context.waker());
        match &mut self.upgrade {
            Some(upgrade) => upgrade.poll_unpin(context),
            None => Poll::Ready(Err(io::Error::other("newer connections have taken its place"))),
        }
    }
}

impl Transport for LimitedHandshakes {
    type Output = Connection;
    type Error = io::Error;
    type ListenerUpgrade = Upgrade;
    type Dial = Upgrade;

    fn listen_on(&mut self, id: ListenerId, address: Multiaddr) -> Result<(), TransportError<io::Error>> {
        self.inner.listen_on(id, address)
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.inner.remove_listener(id)
    }

    fn dial(&mut self, address: Multiaddr, options: DialOpts) -> Result<Upgrade, TransportError<io::Error>> {
        self.inner.dial(address, options)
    }

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<TransportEvent<Upgrade, io::Error>> {
        let polled = Pin::new(&mut self.inner).poll(context);
        polled.map(|event| event.map_upgrade(|upgrade| self.admit(upgrade)))
    }
}
