//! What some blocks need, and from whom to whom they are to be copied.

use custos_evidence::encoding::encode;
use custos_evidence::repair::Repair;
use custos_evidence::{Digest, NodeId};

use crate::placement::{Piece, Survey};

/// In a large fleet nearly any node will do, so a few are tried before all are gone through.
const RANDOM_TRIES: usize = 8;

pub(crate) struct Need {
    pub(crate) ranks: Vec<NodeId>,
    pub(crate) copies: bool,
    pub(crate) sites: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    /// Each tries other nodes.
    pub(crate) number: u64,
    /// The last one brought nothing. Its source may have signed for blocks that it does not have.
    pub(crate) has_failed: bool,
}

impl Need {
    /// `ranks` are those that are owed the piece and lack it.
    pub(crate) fn of<'a>(survey: &Survey<'a>, piece: &Piece<'a>, ranks: Vec<NodeId>) -> Self {
        Self { ranks, copies: survey.lacks_copies(piece.holding), sites: survey.lacks_sites(piece.holding) }
    }

    pub(crate) fn is_none(&self) -> bool {
        self.ranks.is_empty() && !self.copies && !self.sites
    }
}

impl Attempt {
    /// Picks a source and a new holder. Two collectors with the same report pick the same, and so copy only once.
    pub(crate) fn pick<'a>(self, survey: &Survey<'a>, piece: &Piece<'a>, need: &Need) -> Option<Repair> {
        let Survey { origin, presence, fleet, .. } = *survey;
        let digest = Digest::tagged("custos/repair", &encode(&(origin, piece.blocks.first(), self.number)));
        let mut random = fastrand::Rng::with_seed(u64::from_be_bytes(*digest.0.first_chunk()?));
        let itself = fleet.node(&origin.name).map(|node| node.id()).filter(|it| presence.reachable.contains(it));
        let mut sources: Vec<_> = survey.holders(piece).filter(|holder| presence.reachable.contains(holder)).collect();
        sources.extend(itself.as_ref().filter(|_| sources.is_empty() || self.has_failed));
        let from = random.choice(sources)?.clone();

        // A rank that never takes its copy must not leave the blocks short.
        let has_tried_ranks = self.has_failed && self.number % 2 == 1;
        let to = if (need.copies || need.sites) && (need.ranks.is_empty() || has_tried_ranks) {
            any_free_node(survey, piece, need, &mut random)
        } else {
            random.choice(Vec::from_iter(need.ranks.iter().filter(|rank| presence.takes_copies(rank))))
        };
        Some(Repair { origin: origin.clone(), runs: Vec::new(), from, to: to?.clone() })
    }
}

fn any_free_node<'a>(
    survey: &Survey<'a>,
    piece: &Piece<'a>,
    need: &Need,
    random: &mut fastrand::Rng,
) -> Option<&'a NodeId> {
    let Survey { origin, presence, fleet, .. } = *survey;
    let is_free = |node: &&NodeId| {
        node.name != origin.name
            && fleet.understands_blocks_of(&node.name, &origin.name)
            && survey.holders(piece).all(|holder| holder != *node)
    };
    let is_ideal = |node: &&NodeId| is_free(node) && (!need.sites || survey.adds_a_site(piece.holding, node));
    let tried = (0..RANDOM_TRIES).filter_map(|_| random.choice(&presence.takers)).find(is_ideal);
    let ideal = tried.or_else(|| random.choice(Vec::from_iter(presence.takers.iter().filter(is_ideal))));
    ideal.or_else(|| random.choice(Vec::from_iter(presence.takers.iter().filter(|it| need.copies && is_free(it)))))
}
