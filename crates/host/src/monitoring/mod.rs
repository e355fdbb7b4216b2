//! What monitors and people look at: metrics, pages and plots.

pub mod chart;
pub mod histogram;
pub mod html;
pub mod http;
pub mod metrics;
