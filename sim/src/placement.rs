//! `--placement`, which several commands take.

use custos_evidence::terms;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Placement {
    /// A block's holders are drawn by hidden lot, as in a new fleet
    Lot,
    /// The first r auditors to come hold it, as in the paper
    #[default]
    FirstCome,
}

impl From<Placement> for terms::Placement {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Lot => Self::Lot,
            Placement::FirstCome => Self::FirstCome,
        }
    }
}
