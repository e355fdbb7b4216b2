//! A trace or a tree as text, JSON or DOT. In each, log text stays text.

use std::collections::BTreeMap;

use custos_host::cli::terminal::{harmless, one_line};
use custos_host::cli::when::precise;
use serde_json::json;

use super::graph::{Basis, Cause, Step, Trace, What};

/// Deeper levels of a tree are not indented further, and say how deep they are.
const MAX_INDENT: usize = 24;
const TEXT_CHARACTERS: usize = 240;
const LABEL_CHARACTERS: usize = 70;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    /// For people. Long command lines are cut
    Text,
    /// One object
    Json,
    /// For Graphviz: pipe it to `dot -Tsvg`
    Dot,
}

pub(super) fn trace(trace: &Trace, format: Format) -> String {
    in_format(trace, format, as_list)
}

pub(super) fn tree(tree: &Trace, format: Format) -> String {
    in_format(tree, format, as_tree)
}

/// On one line, and with `…` where it was cut.
pub(crate) fn shortened(text: &str, characters: usize) -> String {
    let text = one_line(text);
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

fn in_format(trace: &Trace, format: Format, as_lines: fn(&Trace) -> Vec<String>) -> String {
    match format {
        Format::Json => harmless(&as_json(trace).to_string()),
        Format::Dot => as_dot(trace),
        Format::Text => {
            let heading = (!trace.open_ends.is_empty()).then(|| "\nWhere it ends:".to_owned());
            let ends = trace.open_ends.iter().map(|text| format!("  {}", one_line(text)));
            Vec::from_iter(as_lines(trace).into_iter().chain(heading).chain(ends)).join("\n")
        }
    }
}

fn as_list(trace: &Trace) -> Vec<String> {
    let (mut lines, digits) = (Vec::new(), trace.steps.len().to_string().len());
    let width = trace.steps.iter().map(|step| step.node().len()).max().unwrap_or(0);
    if let Some(record) = &trace.record {
        lines.push(format!(
            "From {} {record}, which belongs to step {} (*). Times are each host's own.\n",
            record.node,
            trace.start + 1
        ));
    }
    for (place, step) in trace.steps.iter().enumerate() {
        let (mark, text) = (if place == trace.start { '*' } else { ' ' }, shortened(&step.text, TEXT_CHARACTERS));
        lines.push(format!("{:digits$}{mark} {}  {:width$}  {text}", place + 1, precise(step.time), step.node()));
        let grounds = [format!("[{}]", step.citations())].into_iter().chain(step.causes.iter().map(Cause::to_string));
        lines.push(format!("{:digits$}      {}", "", Vec::from_iter(grounds).join("  ")));
    }
    lines
}

fn as_tree(tree: &Trace) -> Vec<String> {
    let (mut children, mut pending, mut lines) = (vec![Vec::new(); tree.steps.len()], Vec::new(), Vec::new());
    for (place, step) in tree.steps.iter().enumerate() {
        match step.causes.first() {
            Some(parent) => children[parent.step].push(place),
            None => pending.push((place, 0)),
        }
    }
    while let Some((place, depth)) = pending.pop() {
        let (step, mark) = (&tree.steps[place], if place == tree.start { '*' } else { ' ' });
        let level = if depth > MAX_INDENT { format!("({depth}) ") } else { String::new() };
        let (indent, text) = ("  ".repeat(depth.min(MAX_INDENT)), shortened(&step.text, TEXT_CHARACTERS));
        lines.push(format!("{} {mark} {indent}{level}{text}  [{}]", precise(step.time), step.citations()));
        pending.extend(children[place].iter().rev().map(|child| (*child, depth + 1)));
    }
    lines
}

fn as_json(trace: &Trace) -> serde_json::Value {
    let cause = |Cause { step, link }: &Cause| json!({"step": step + 1, "basis": link.basis.name(), "relation": link.relation, "reason": link.reason});
    let steps = (1..).zip(&trace.steps).map(|(number, step): (usize, &Step)| {
        let mut object = json!(step.what);
        object["step"] = json!(number);
        object["node"] = json!(step.node());
        object["time"] = json!(precise(step.time));
        object["text"] = json!(step.text);
        object["forgeable"] = json!(step.is_hearsay);
        object["records"] = json!(step.records);
        object["causes"] = step.causes.iter().map(cause).collect();
        object
    });
    json!({"version": 1, "record": trace.record, "start": trace.start + 1, "steps": Vec::from_iter(steps), "open_ends": trace.open_ends})
}

fn as_dot(trace: &Trace) -> String {
    let (mut by_node, mut edges) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (number, step) in (1..).zip(&trace.steps) {
        let shape = match step.what {
            What::Process { .. } => "box",
            What::Login { .. } => "house",
            What::Connection { .. } => "cds",
            What::File { .. } => "note",
        };
        let label = [format!("{number}. {}", step.text), format!("{} [{}]", precise(step.time), step.citations())];
        let (label, pen) = (
            label.map(|line| quoted(&shortened(&line, LABEL_CHARACTERS))).join("\\n"),
            if number == trace.start + 1 { 3 } else { 1 },
        );
        by_node
            .entry(step.node())
            .or_default()
            .push(format!("    s{number} [shape={shape}, penwidth={pen}, label=\"{label}\"];"));
        edges.extend(step.causes.iter().map(|Cause { step, link }| {
            let style = if link.basis == Basis::Inferred { "dashed" } else { "solid" };
            format!("  s{} -> s{number} [style={style}, label=\"{}\"];", step + 1, link.basis.name())
        }));
    }
    let clusters = by_node.iter().enumerate().map(|(place, (node, steps))| {
        format!("  subgraph cluster_{place} {{\n    label=\"{}\";\n{}\n  }}", quoted(node), steps.join("\n"))
    });
    let ends = String::from_iter(trace.open_ends.iter().map(|text| format!("{}\\l", quoted(&one_line(text)))));
    format!("digraph trace {{\n  label=\"{ends}\";\n{}\n}}", Vec::from_iter(clusters.chain(edges)).join("\n"))
}

/// Graphviz gives a meaning to `\N` and its like, and to HTML's entities.
fn quoted(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
