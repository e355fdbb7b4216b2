//! Prometheus's text format.

use std::fmt::Write;

use crate::histogram::Distribution;

pub struct Exposition {
    prefix: &'static str,
    label: Option<&'static str>,
    text: String,
}

impl Exposition {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, label: None, text: String::new() }
    }

    /// From here on, the text beside each value is this label's.
    pub fn labelled_by(&mut self, label: &'static str) -> &mut Self {
        self.label = Some(label);
        self
    }

    pub fn gauge<'a>(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (&'a str, u64)>) {
        self.add("gauge", name, help, values);
    }

    pub fn counter<'a>(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (&'a str, u64)>) {
        self.add("counter", &format!("{name}_total"), help, values);
    }

    /// Each comes with its labels, as they stand between the braces.
    pub fn histogram<'a>(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (String, &'a Distribution)>) {
        let name = format!("{}_{name}_seconds", self.prefix);
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} histogram");
        for (labels, Distribution { count, sum_seconds, buckets, .. }) in all {
            // Every series costs a monitor memory, so of each decade it gets the bounds 1, 2 and 5.
            for (bound, within) in buckets.iter().step_by(2) {
                let _ = writeln!(self.text, "{name}_bucket{{{labels},le=\"{}\"}} {within}", *bound as f64 / 1e6);
            }
            let _ = writeln!(self.text, "{name}_bucket{{{labels},le=\"+Inf\"}} {count}");
            let _ = writeln!(self.text, "{name}_sum{{{labels}}} {sum_seconds}\n{name}_count{{{labels}}} {count}");
        }
    }

    pub fn finish(self) -> String {
        self.text
    }

    fn add<'a>(&mut self, kind: &str, name: &str, help: &str, values: impl IntoIterator<Item = (&'a str, u64)>) {
        let name = format!("{}_{name}", self.prefix);
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        for (text, value) in values {
            let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let label = self.label.map(|label| format!("{{{label}=\"{text}\"}}"));
            let _ = writeln!(self.text, "{name}{} {value}", label.unwrap_or_default());
        }
    }
}
