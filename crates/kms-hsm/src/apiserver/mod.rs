//! What apiservers tell of themselves, in their metrics and by their clocks.

pub(crate) mod clocks;
mod metrics;
pub(crate) mod parse;

pub use self::metrics::{ApiServerMetrics, Counters, Counts, KMS_PREFIX, Scrape, metric_hash, prefix};
