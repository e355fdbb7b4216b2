#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]
#![allow(clippy::duplicate_mod, reason = "one suite runs both ways")]

mod erasure;
mod hostile_host;
mod watermark;

#[path = "."]
mod directly {
    mod conformance;

    const LOAD: custos_testkit::Load = custos_testkit::DIRECTLY;
}

#[path = "."]
mod through_bytes {
    mod conformance;

    const LOAD: custos_testkit::Load = custos_testkit::THROUGH_BYTES;
}
