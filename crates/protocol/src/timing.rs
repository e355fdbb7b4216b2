//! The deadlines that follow from T and µ.

use std::time::Duration;

use custos_evidence::roster::Parameters;

/// A transfer that is slower than this is not waited for: the next rank is invited too.
const USUAL_BYTES_PER_SECOND: f64 = 128.0 * 1024.0;
/// One that is slower than this is given up. It may be sharing a thin link with others.
const MIN_BYTES_PER_SECOND: f64 = 32.0 * 1024.0;

/// How long a peer may take to verify and store a page, or to read one from its disk.
pub const WORK: Duration = Duration::from_secs(30);

/// The time that `bytes` are expected to take at most, on top of the wait for them to begin.
pub fn transfer(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / USUAL_BYTES_PER_SECOND)
}

/// The time that they are allowed.
pub fn slowest_transfer(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_SECOND)
}

/// An audit begins no new page after this long. The next audit takes over.
pub fn audit_bound(parameters: &Parameters) -> Duration {
    parameters.period().max(Duration::from_secs(10))
}

/// A challenge that fails at once, as on a refused connection, is tried again at this interval until µ is over.
pub fn retry_interval(parameters: &Parameters) -> Duration {
    parameters.timeout() / 4
}

/// How long a response may wait for its commit. After that the durable head has to do.
pub fn commit_wait(parameters: &Parameters) -> Duration {
    parameters.timeout() / 3
}

/// How long a stopping node tries to hand over its last blocks.
pub fn handover(parameters: &Parameters) -> Duration {
    (parameters.timeout() * 2).clamp(Duration::from_secs(2), Duration::from_secs(30))
}

/// How long a lot stays open on a busy host: as long as r audits take on average.
pub fn lot_time(parameters: &Parameters) -> Duration {
    parameters.period() * parameters.replicas / parameters.fanout
}

/// How long a drawn holder has to answer before the next rank is invited too.
pub fn patience_with_a_rank(parameters: &Parameters) -> Duration {
    (parameters.timeout() / 2).min(Duration::from_secs(1))
}
