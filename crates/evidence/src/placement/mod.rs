//! Who is to hold which blocks: the fleet's terms, a log's lots, and the draw that follows from both.

pub(crate) mod draw;
pub mod lot;
pub mod terms;
pub(crate) mod terms_file;
