//! How many transfers run at once. That bounds the memory, and slow nodes get a lane of their own.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

const QUICK_PAGES: usize = 8;
const SLOW_PAGES: usize = 8;
/// Each has several pages under way.
const HAULS: usize = 4;
const QUICK: Duration = Duration::from_millis(500);

pub(super) struct Lanes {
    quick: Semaphore,
    slow: Semaphore,
    pub(super) hauls: Semaphore,
}

impl Lanes {
    pub(super) fn new() -> Self {
        Self { quick: Semaphore::new(QUICK_PAGES), slow: Semaphore::new(SLOW_PAGES), hauls: Semaphore::new(HAULS) }
    }

    /// A transfer that takes too long for the quick lane goes on in the slow one, or begins again when that has room.
    /// Keep the permit for as long as the page.
    pub(super) async fn transfer<T, F: Future<Output = T>>(
        &self,
        is_slow: &mut bool,
        transfer: impl Fn() -> F,
    ) -> Result<(T, SemaphorePermit<'_>)> {
        if !*is_slow {
            let (permit, mut running) = (self.quick.acquire().await?, Box::pin(transfer()));
            if let Ok(page) = timeout(QUICK, &mut running).await {
                return Ok((page, permit));
            }
            drop(permit);
            *is_slow = true;
            if let Ok(permit) = self.slow.try_acquire() {
                return Ok((running.await, permit));
            }
        }
        let permit = self.slow.acquire().await?;
        let began = Instant::now();
        let page = transfer().await;
        *is_slow = began.elapsed() > QUICK;
        Ok((page, permit))
    }
}
