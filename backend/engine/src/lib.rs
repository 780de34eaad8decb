//! Inference for looped language models, with every activation open to reading and editing.
//!
//! A [`Checkpoint`] becomes an [`Engine`], which takes [`Request`](shared::request::Request)s.
//! Each pass of the engine schedules some positions, plans them as plain tables, runs the plan
//! on the device and hands back what was read.

pub mod check;
pub mod checkpoint;
mod cpu;
mod engine;
mod error;
mod footprint;
mod forward;
mod gpu;
pub mod hub;
mod job;
mod kernels;
mod load;
mod noise;
mod outcome;
mod plan;
mod planner;
mod receipt;
mod scheduler;
mod validate;
mod wavefront;
mod weights;

pub use checkpoint::Checkpoint;
pub use cpu::read_bandwidth;
pub use engine::{Engine, Tally};
pub use error::{Error, Result};
pub use footprint::Footprint;
pub use gpu::cuda_sources;
#[cfg(unix)]
pub use gpu::toolkit_from_wheels;
pub use job::Limits;
pub use kernels::Launches;
pub use load::devices;
pub use outcome::{Outcome, Outcomes, Update};
pub use validate::validate;
