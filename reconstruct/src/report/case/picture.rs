//! The steps that lead to a trace's start, from top to bottom, each host a little further to the right.

use custos_host::cli::terminal::time;

use crate::trace::graph::{Basis, Trace, What};
use crate::trace::shortened;

pub(super) const WIDTH: usize = 900;
pub(super) const BOX_WIDTH: usize = 640;
pub(super) const BOX_HEIGHT: usize = 33;
const ROW: usize = 47;
/// Arrows that pass other boxes run here, left of them all.
const GUTTER: usize = 44;
const CHARACTERS: usize = 92;
/// More do not fit on a sheet. Those nearest to the start stay.
const MAX_ROWS: usize = 36;
const COLOURS: usize = 6;

#[derive(Default)]
pub(super) struct Picture {
    pub(super) boxes: Vec<StepBox>,
    pub(super) arrows: Vec<Arrow>,
    pub(super) height: usize,
    pub(super) left_out: usize,
}

pub(super) struct StepBox {
    step: usize,
    pub(super) x: usize,
    pub(super) y: usize,
    pub(super) colour: usize,
    /// A login or the start.
    pub(super) stands_out: bool,
    pub(super) heading: String,
    pub(super) text: String,
}

pub(super) struct Arrow {
    /// In SVG's path language.
    pub(super) path: String,
    pub(super) is_inferred: bool,
}

impl Picture {
    pub(super) fn of(trace: &Trace) -> Self {
        let all = Vec::from_iter(
            trace.leads_to_start().into_iter().enumerate().filter_map(|(place, leads)| leads.then_some(place)),
        );
        let (left_out, mut nodes) = (all.len().saturating_sub(MAX_ROWS), Vec::new());
        let shown = &all[left_out..];
        for node in shown.iter().map(|place| trace.steps[*place].node()) {
            nodes.extend((!nodes.contains(&node)).then_some(node));
        }
        let stride = (WIDTH - GUTTER - BOX_WIDTH - 2) / nodes.len().saturating_sub(1).max(1);
        let to_box = |(row, place): (usize, &usize)| {
            let step = &trace.steps[*place];
            let lane = nodes.iter().position(|node| *node == step.node()).unwrap_or(0);
            // In black and white, a short arrow's dashes hardly show.
            let is_inferred = step.causes.iter().any(|cause| cause.link.basis == Basis::Inferred);
            let basis = if is_inferred { " · by an inferred link" } else { "" };
            StepBox {
                step: *place,
                x: GUTTER + lane * stride,
                y: 2 + row * ROW,
                colour: lane % COLOURS,
                stands_out: *place == trace.start || matches!(step.what, What::Login { .. }),
                heading: format!(
                    "Step {} · {} · {} · {}{basis}",
                    place + 1,
                    step.node(),
                    time(step.time),
                    step.citations()
                ),
                text: shortened(&step.text, CHARACTERS),
            }
        };
        let mut picture = Self {
            boxes: shown.iter().enumerate().map(to_box).collect(),
            height: shown.len() * ROW,
            left_out,
            ..Self::default()
        };
        picture.add_arrows(trace);
        picture
    }

    fn add_arrows(&mut self, trace: &Trace) {
        let mut detours = 0;
        for to in &self.boxes {
            for cause in &trace.steps[to.step].causes {
                let Some(from) = self.boxes.iter().find(|it| it.step == cause.step) else { continue };
                let path = if from.y + ROW == to.y {
                    format!("M{} {}V{}", from.x.max(to.x) + 40, from.y + BOX_HEIGHT, to.y)
                } else {
                    detours += 1;
                    let x = 4 + detours % 4 * 8;
                    format!("M{} {}H{x}V{}H{}", from.x, from.y + BOX_HEIGHT * 2 / 3, to.y + BOX_HEIGHT / 3, to.x)
                };
                self.arrows.push(Arrow { path, is_inferred: cause.link.basis == Basis::Inferred });
            }
        }
    }
}
