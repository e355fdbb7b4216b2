//! Audits: when they happen, their two sides, and what an auditor remembers of them.

mod agenda;
mod auditor;
mod examination;
mod gossip;
mod page;
mod sightings;
mod target;
mod urgent;

pub use agenda::{Agenda, Cause, FAIR_SHARE_BURST, FAIR_SHARE_MARGIN, Task};
pub(crate) use auditor::{accept_invitation, follow_agenda, take_delivery};
pub use examination::{BlockFault, Examination};
pub(crate) use gossip::handle_gossip;
pub(crate) use page::SharedPage;
pub(crate) use sightings::with_highest_known;
pub use sightings::{Incident, Incidents, Sightings};
pub(crate) use target::{Invited, answer_challenge, hand_over, invite, seek_copies};
pub use urgent::{SignCounts, UrgentBlock, VitalSigns};
pub(crate) use urgent::{UrgentBlocks, send_off};

/// What the machine calls an audit that a round has drawn, and one that an accusation has called for.
pub const ROUND_AUDIT: &str = "an audit";
const SECOND_AUDIT: &str = "a second audit";
const WITNESS_AUDIT: &str = "a witness's audit";
