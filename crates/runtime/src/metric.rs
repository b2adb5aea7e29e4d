//! Declares a metric once, for both `/metrics` and the generated reference.

use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result,
    core::Collector,
};

/// Declares a constant for each metric, and `ALL` with every one. A metric's doc comment is its help text.
#[macro_export]
macro_rules! metrics {
    ($($(#[doc = $help:literal])+ $constant:ident = $name:literal $labels:tt;)+) => {
        $(
            $(#[doc = $help])+
            pub const $constant: $crate::metric::Metric =
                $crate::metric::Metric { name: $name, labels: &$labels, help: concat!($($help),+).trim_ascii() };
        )+
        /// Every metric that is declared here.
        pub const ALL: &[$crate::metric::Metric] = &[$($constant),+];
    };
}

/// What a metric is called, and what it means.
#[derive(Debug, Clone, Copy)]
pub struct Metric {
    /// Its full name.
    pub name: &'static str,
    /// The names of its labels, in the order in which their values are given.
    pub labels: &'static [&'static str],
    /// What its value means, for users.
    pub help: &'static str,
}

impl Metric {
    /// Makes a collector of the type that the caller needs.
    pub fn collector<C: FromMetric>(self) -> Result<C> {
        C::from_metric(self)
    }

    /// Makes a collector, and registers it.
    pub fn register<C: FromMetric>(self, registry: &Registry) -> Result<C> {
        register(registry, self.collector()?)
    }

    /// For a collector that needs further options, such as a histogram with buckets of its own.
    pub fn opts(self) -> Opts {
        Opts::new(self.name, self.help)
    }
}

/// Registers a collector, and hands it back.
pub fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> Result<C> {
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}

/// A collector that can be made from a [`Metric`].
pub trait FromMetric: Collector + Clone + 'static {
    /// Fails if the name or a label is invalid.
    fn from_metric(metric: Metric) -> Result<Self>;
}

macro_rules! from_metric {
    ($($collector:ty),+: |$metric:ident| $make:expr) => {
        $(impl FromMetric for $collector {
            fn from_metric($metric: Metric) -> Result<Self> {
                $make
            }
        })+
    };
}

from_metric!(IntCounter, IntGauge: |metric| Self::with_opts(metric.opts()));
from_metric!(IntCounterVec, IntGaugeVec, GaugeVec: |metric| Self::new(metric.opts(), metric.labels));
from_metric!(HistogramVec: |metric| Self::new(HistogramOpts::from(metric.opts()), metric.labels));

#[cfg(test)]
mod tests {
    use prometheus::TextEncoder;

    use super::*;

    metrics! {
        /// The first line,
        /// and the second.
        CALLS = "calls_total" ["code"];
    }

    #[test]
    fn the_doc_comment_is_the_help_text() {
        let registry = Registry::new();
        ALL[0].register::<IntCounterVec>(&registry).unwrap().with_label_values(&["200"]).inc();
        assert_eq!(
            TextEncoder::new().encode_to_string(&registry.gather()).unwrap(),
            "# HELP calls_total The first line, and the second.\n# TYPE calls_total counter\ncalls_total{code=\"200\"} 1\n"
        );
    }
}
