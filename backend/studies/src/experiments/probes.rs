//! A loop probe at each recorded site that has more than one loop.

use engine::checkpoint::Tokenizer;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    manifest::Stage,
    npy::Array,
    probe::{
        Probe,
        trial::{Prediction, Trained, Trial},
    },
    results::{
        evals::Sequence,
        probes::{RESULTS, SiteProbe, TokenInContext, weights_path},
    },
    site::Site,
    study::ProbeSettings,
    tokens::{META, Token, array_path},
};

use super::{Context, Experiment, Lab};
use crate::{
    Result,
    error::{At, require},
    files::arrays,
    folder::Desk,
};

/// Tokens kept for each cell of a confusion matrix.
const EXAMPLES: usize = 12;

pub struct Probes {
    settings: ProbeSettings,
    sites: Vec<Site>,
    seed: u64,
    sequences: usize,
}

#[derive(Serialize, Deserialize)]
struct ProbePart {
    result: SiteProbe,
    probe: Probe,
}

impl Probes {
    /// None for a model with one loop, which leaves nothing to tell apart.
    pub fn new(
        settings: &ProbeSettings,
        recorded: &[Site],
        context: &Context,
    ) -> Result<Option<Self>> {
        let sites: Vec<_> =
            recorded.iter().copied().filter(|&site| context.model.entries(site) > 1).collect();
        let sequences = context.outlines.len();
        if context.model.loops == 1 {
            return Ok(None);
        }
        require!(
            !sites.is_empty(),
            "[probes] needs a site in [activations] that is recorded in every loop"
        );
        require!(
            sequences > 1,
            "[probes] needs at least two sequences: one to hold out, and one to train on"
        );
        settings.check()?;
        Ok(Some(Self { settings: settings.clone(), sites, seed: context.study.seed, sequences }))
    }
}

impl Experiment for Probes {
    fn stage(&self) -> Stage {
        Stage::Probes
    }

    fn input(&self) -> Option<Stage> {
        Some(Stage::Activations)
    }

    fn settings(&self) -> Value {
        json!([self.settings, self.seed])
    }

    fn units(&self) -> usize {
        self.sites.len()
    }

    fn bytes(&self) -> u64 {
        (self.sites.len() as u64) << 18
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let tokens = arrays::read_tokens(&lab.desk.folder.root.join(META))?;
        let sequences = lab.desk.sequences(&Vec::from_iter(0..self.sequences))?;
        for &unit in units {
            let site = self.sites[unit];
            let path = lab.desk.folder.root.join(array_path(site));
            let file = arrays::map(&path)?;
            let mut tick = |_| lab.desk.tick();
            let array = Array::parse(&file).at(&path)?;
            let Trained { probe, result, predictions, .. } =
                Trial::of_loops(&array, &tokens, &self.settings, self.seed)
                    .run(&mut tick)
                    .at(&path)?;

            let in_context =
                |token: usize| in_context(&tokens[token], &sequences, &lab.checkpoint.tokenizer);
            let examples = examples(&predictions, result.confusion.len(), in_context);
            lab.desk.parts.write_json(
                unit,
                &ProbePart { result: SiteProbe { site, probe: result, examples }, probe },
            )?;
            lab.desk.advance(1.0, 0, "iterations")?;
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let mut results = Vec::new();
        for unit in 0..self.sites.len() {
            let ProbePart { result, probe } = lab.desk.parts.read_json(unit)?;
            store_weights(&mut lab.desk, result.site, &probe)?;
            results.push(result);
        }
        store(&mut lab.desk, &results)
    }
}

pub fn store_weights(desk: &mut Desk, site: Site, probe: &Probe) -> Result<()> {
    desk.write(&weights_path(site), &probe.to_safetensors().at(weights_path(site))?)
}

pub fn store(desk: &mut Desk, results: &[SiteProbe]) -> Result<()> {
    for SiteProbe { site, probe, .. } in results {
        desk.figure(format!("{site}: probe accuracy"), Some(probe.test_accuracy));
        desk.figure(
            format!("{site}: norm-only accuracy"),
            probe.norm_only().map(|control| control.value),
        );
    }
    desk.write_json(RESULTS, &results)
}

/// For each cell of the confusion matrix, tokens spread evenly over those that it holds.
fn examples(
    predictions: &[Prediction],
    loops: usize,
    in_context: impl Fn(usize) -> TokenInContext,
) -> Vec<Vec<Vec<TokenInContext>>> {
    let mut cells = vec![vec![Vec::new(); loops]; loops];
    predictions.iter().for_each(|p| cells[p.actual][p.predicted].push(p.token));
    let sample = |tokens: &Vec<usize>| {
        let count = tokens.len().min(EXAMPLES);
        (0..count).map(|i| in_context(tokens[(2 * i + 1) * tokens.len() / (2 * count)])).collect()
    };
    cells.iter().map(|row| row.iter().map(sample).collect()).collect()
}

fn in_context(token: &Token, sequences: &[Sequence], tokenizer: &Tokenizer) -> TokenInContext {
    let (seq_id, pos) = (token.seq_id as usize, token.pos as usize);
    let ids = sequences[seq_id].tokens();
    TokenInContext {
        seq_id,
        pos,
        before: tokenizer.decode(&ids[pos.saturating_sub(10)..pos]),
        token: tokenizer.piece(ids[pos]),
        after: tokenizer.decode(&ids[pos + 1..ids.len().min(pos + 5)]),
    }
}
