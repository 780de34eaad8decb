//! The experiments of looplens, and the run folder that they fill.
//!
//! A study file becomes a list of experiments. Each makes requests of the engine and reduces
//! what comes back into files of the run folder.

mod error;
pub mod experiments;
pub mod export;
pub mod files;
pub mod folder;
pub mod grade;
pub mod import;
pub mod positions;
pub mod push;
pub mod replay;
pub mod run;

pub use error::{Error, Result};
