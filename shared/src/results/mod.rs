//! The contents of a run folder's result files, a module per experiment.

pub mod detection;
pub mod dynamics;
pub mod evals;
pub mod lens;
pub mod probes;
pub mod steering;
