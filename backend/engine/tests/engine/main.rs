//! The engine against reference values, and against the faults that its peers' users have met.

mod invariants;
mod ouro;
mod smollm2;
mod wavefront;

use std::{path::PathBuf, sync::Arc};

use looplens_engine::{Checkpoint, Engine, Outcome};
use shared::{
    request::{Read, Request, Spans, Tap},
    study::{Device, Dtype, ModelSettings},
};

fn reference(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../tests/reference", name].iter().collect()
}

fn reference_json(name: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(reference(name)).unwrap()).unwrap()
}

fn parse<T: serde::de::DeserializeOwned>(value: &serde_json::Value) -> T {
    T::deserialize(value).unwrap()
}

fn tiny() -> ModelSettings {
    let id = reference("ouro-tiny").display().to_string();
    ModelSettings { id, device: Device::Cpu, dtype: Dtype::F32, ..ModelSettings::default() }
}

fn load(settings: &ModelSettings) -> (Checkpoint, Engine) {
    let checkpoint = Checkpoint::open(settings, Arc::new(|_, _, _| {})).unwrap();
    let engine = Engine::load(&checkpoint, settings).unwrap();
    (checkpoint, engine)
}

fn tap(site: &str, read: Read) -> Tap {
    Tap { site: site.parse().unwrap(), positions: Spans::all(), read }
}

fn run(engine: &mut Engine, request: Request) -> Outcome {
    engine.run([request]).unwrap().remove(0)
}

#[track_caller]
fn assert_close(what: &str, got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len(), "{what}");
    let worst =
        got.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    assert!(worst <= tolerance, "{what} is off by {worst}");
}
