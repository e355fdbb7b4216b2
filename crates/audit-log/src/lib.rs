//! The one parser of Linux audit records.
