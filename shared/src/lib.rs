//! What crosses a boundary in looplens: sites, requests, studies and results, with the array
//! reader, probe solver and statistics that the backend and the browser share.
//!
//! This crate builds for wasm32, so it touches no file, network or device.

pub mod api;
pub mod auc;
pub mod exit_gate;
pub mod geometry;
pub mod manifest;
pub mod npy;
pub mod pca;
pub mod positions;
pub mod probe;
pub mod request;
pub mod results;
pub mod site;
pub mod stats;
pub mod study;
pub mod tiers;
pub mod tokens;
pub mod vector;
