//! The residual arrays, the probes trained on them, and their results.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use shared::{
    npy::Array,
    probe::Probe,
    results::probes::{Controls, ProbeResult, SiteProbe},
    site::{Part, Site},
    stats::Estimate,
    tokens::{META, array_path},
};

use super::Published;
use crate::{Error, Result, error::At, experiments::probes, files::arrays, folder::Desk};

#[derive(Deserialize)]
struct Results {
    test_acc: f64,
    train_acc: f64,
    norm_only_test_acc: f64,
    per_loop_recall: Vec<f64>,
    confusion: Vec<Vec<u64>>,
}

fn site(depth: usize) -> Site {
    Part::Resid.at(depth).into()
}

/// Their layout is already ours, so they are copied.
pub fn import_arrays(published: &Published, desk: &mut Desk) -> Result<()> {
    let layers = desk.folder.manifest.model.geometry.layers;
    let mut tokens = None;
    if let Some(path) = published.find("meta.npz")? {
        tokens = Some(arrays::read_tokens(&path)?.len());
        desk.write(META, &arrays::map(&path)?)?;
    }
    for depth in 0..=layers {
        let Some(path) = published.find(&format!("after{depth}.npy"))? else { continue };
        let file = arrays::map(&path)?;
        match Array::parse(&file).at(&path)?.shape() {
            &[rows, _, _] if tokens.is_none_or(|tokens| tokens == rows) => {
                desk.write(&array_path(site(depth)), &file)?
            }
            shape => {
                return Err(Error::file(
                    &path,
                    format!(
                        "its shape is {shape:?}, not [tokens, loops, width] with a token per row of meta.npz"
                    ),
                ));
            }
        }
    }
    Ok(())
}

pub fn import(published: &Published, desk: &mut Desk) -> Result<()> {
    let mut tensors = published.tensors("loop_probes.pt")?;
    for depth in BTreeSet::from_iter(
        tensors.keys().filter_map(|key| key.split_once('.')?.0.parse::<usize>().ok()),
    ) {
        let [weight, bias, mu, sd] = ["weight", "bias", "mu", "sd"]
            .map(|name| tensors.remove(&format!("{depth}.{name}")).unwrap_or_default());
        probes::store_weights(desk, site(depth), &Probe { weight, bias, mu, sd })?;
    }
    let Some(results) = published.json::<BTreeMap<usize, Results>>("probe_results.json")? else {
        return Ok(());
    };
    let convert = |(depth, results): (usize, Results)| {
        let loops = results.confusion.len() as f64;
        let probe = ProbeResult {
            test_accuracy: results.test_acc,
            test_interval: None,
            train_accuracy: results.train_acc,
            balanced_accuracy: results.per_loop_recall.iter().sum::<f64>() / loops,
            chance: 1.0 / loops,
            controls: Some(Controls {
                norm_only_accuracy: results.norm_only_test_acc,
                controls_converged: true,
                ..Controls::default()
            }),
            recall: results.per_loop_recall.into_iter().map(Estimate::exact).collect(),
            test_tokens: results
                .confusion
                .first()
                .map_or(0, |row| row.iter().sum::<u64>() as usize),
            confusion: results.confusion,
            training: None,
        };
        SiteProbe { site: site(depth), probe, examples: Vec::new() }
    };
    probes::store(desk, &Vec::from_iter(results.into_iter().map(convert)))
}
