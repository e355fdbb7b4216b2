//! One scrape's worth of Prometheus metrics, from figures that are counted elsewhere.

use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::monitoring::histogram::Distribution;

#[derive(Debug)]
pub struct Exposition {
    prefix: &'static str,
    label: Option<&'static str>,
    families: Vec<Family>,
}

#[derive(Debug)]
struct Family {
    name: String,
    help: &'static str,
    kind: MetricType,
    /// Each with its labels.
    samples: Vec<(Vec<(&'static str, String)>, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Number(u64),
    Delays(Distribution),
}

impl Exposition {
    pub fn new(prefix: &'static str) -> Self {
        Self { prefix, label: None, families: Vec::new() }
    }

    /// From here on, the text beside each value is this label's.
    pub fn labelled_by(&mut self, label: &'static str) -> &mut Self {
        self.label = Some(label);
        self
    }

    pub fn gauge<'a>(&mut self, name: &str, help: &'static str, values: impl IntoIterator<Item = (&'a str, u64)>) {
        self.add(MetricType::Gauge, name.into(), help, values, Sample::Number);
    }

    /// It takes no notice of [`Exposition::labelled_by`].
    pub fn gauge_by<'a>(
        &mut self,
        labels: [&'static str; 2],
        name: &str,
        help: &'static str,
        values: impl IntoIterator<Item = ([&'a str; 2], u64)>,
    ) {
        let sample = |(texts, value): ([&str; 2], u64)| {
            (labels.into_iter().zip(texts.map(String::from)).collect(), Sample::Number(value))
        };
        let samples = values.into_iter().map(sample).collect();
        self.families.push(Family { name: name.into(), help, kind: MetricType::Gauge, samples });
    }

    pub fn counter<'a>(&mut self, name: &str, help: &'static str, values: impl IntoIterator<Item = (&'a str, u64)>) {
        self.add(MetricType::Counter, format!("{name}_total"), help, values, Sample::Number);
    }

    pub fn histogram<'a>(
        &mut self,
        name: &str,
        help: &'static str,
        values: impl IntoIterator<Item = (&'a str, &'a Distribution)>,
    ) {
        self.add(MetricType::Histogram, format!("{name}_seconds"), help, values, |it| Sample::Delays(it.clone()));
    }

    pub fn finish(self) -> Result<String> {
        let mut registry = Registry::with_prefix(self.prefix);
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        encode_registry(&mut text, &registry)?;
        // To Prometheus 2, `le="1.0"` is another series than the `le="1"` that operators have stored and query.
        Ok(text.replace(".0\",", "\","))
    }

    fn add<'a, T>(
        &mut self,
        kind: MetricType,
        name: String,
        help: &'static str,
        values: impl IntoIterator<Item = (&'a str, T)>,
        sample: impl Fn(T) -> Sample,
    ) {
        let samples = values
            .into_iter()
            .map(|(text, value)| (Vec::from_iter(self.label.map(|label| (label, text.into()))), sample(value)))
            .collect();
        self.families.push(Family { name, help, kind, samples });
    }
}

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for family in &self.families {
            let mut encoder = encoder.encode_descriptor(&family.name, family.help, None, family.kind)?;
            for (labels, sample) in &family.samples {
                match labels.is_empty() {
                    false => sample.encode(&mut encoder.encode_family(labels)?)?,
                    true => sample.encode(&mut encoder)?,
                }
            }
        }
        Ok(())
    }
}

impl Sample {
    fn encode(&self, encoder: &mut MetricEncoder<'_>) -> fmt::Result {
        let Distribution { count, sum_seconds, buckets, .. } = match self {
            // A counter too. In the format that we serve, its `_total` is part of the name, and must not be added again.
            Self::Number(number) => return encoder.encode_gauge(number),
            Self::Delays(delays) => delays,
        };
        // Every series costs a monitor memory, so of each decade it gets the bounds 1, 2 and 5.
        let bounds = buckets.iter().step_by(2).map(|(micros, within)| (*micros as f64 / 1e6, *within));
        let mut below = 0;
        let own_share = |(bound, within): (f64, u64)| (bound, within - std::mem::replace(&mut below, within));
        let buckets: Vec<_> = bounds.chain([(f64::INFINITY, *count)]).map(own_share).collect();
        encoder.encode_histogram::<NoLabelSet>(*sum_seconds, *count, &buckets, None)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::monitoring::histogram::Histogram;

    #[test]
    fn names_types_and_bounds_are_spelled_as_released() {
        let mut delays = Histogram::default();
        delays.add(Duration::from_millis(700), 3);
        let mut out = Exposition::new("custos");
        out.counter("blocks", "Blocks.", [("", u64::MAX)]);
        out.labelled_by("stage").histogram("delay", "Delays.", [("a\"b", &delays.distribution())]);
        let text = out.finish().unwrap();
        for line in [
            "# TYPE custos_blocks_total counter",
            "custos_blocks_total 18446744073709551615",
            "custos_delay_seconds_bucket{le=\"0.00001\",stage=\"a\\\"b\"} 0",
            "custos_delay_seconds_bucket{le=\"1\",stage=\"a\\\"b\"} 3",
            "custos_delay_seconds_bucket{le=\"1000\",stage=\"a\\\"b\"} 3",
            "custos_delay_seconds_bucket{le=\"+Inf\",stage=\"a\\\"b\"} 3",
        ] {
            assert!(text.lines().any(|it| it == line), "no {line} in\n{text}");
        }
    }
}
