//! A patching map as the user describes it, checked and in tokens.

use engine::{Checkpoint, Outcome};
use serde::Serialize;
use shared::{
    geometry::Geometry,
    request::{Read, Request, Spans, Tap},
    results::lens::visible,
    site::{Loop, Part, Point, Site},
    study::{ChatSettings, Grain, PatchCase, PatchSettings, Replacement},
};

use crate::{
    Result,
    error::require,
    experiments::{Context, dynamics::continuation},
};

/// A text, and the taps that score it.
pub type Question = (Vec<u32>, Vec<Tap>);

#[derive(Serialize)]
pub struct Map {
    pub name: String,
    /// The site in each layer that has a row.
    pub sites: Vec<Site>,
    pub donor: Donor,
    pub by: Grain,
    pub columns: Vec<String>,
    pub control: bool,
    pub cases: Vec<Case>,
    /// Whether every answer and foil is one token, so that two logits are the whole measure.
    by_logits: bool,
}

/// Where the values that are put in come from.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Donor {
    CleanPrompt,
    Loop(Loop),
    Zero,
    Mean,
}

#[derive(Serialize)]
pub struct Case {
    pub clean: Vec<u32>,
    /// The prompt that is patched: the corrupted one, or else the clean one.
    pub patched: Vec<u32>,
    /// The answer, and the foil if there is one.
    answers: Vec<Vec<u32>>,
}

impl Map {
    pub fn new(index: usize, settings: &PatchSettings, context: &Context) -> Result<Self> {
        let (model, name) =
            (context.model, settings.name.clone().unwrap_or(format!("map {}", index + 1)));
        let donor = match (settings.from_loop, settings.with) {
            (Some(from), _) => Donor::Loop(from),
            (None, Replacement::Clean) => Donor::CleanPrompt,
            (None, Replacement::Zero) => Donor::Zero,
            (None, Replacement::Mean) => Donor::Mean,
        };
        require!(
            settings.from_loop.is_none() || settings.with == Replacement::Clean,
            "`{name}` may have `from_loop` or `with`, not both"
        );
        require!(
            !settings.site.contains(['.', '@']),
            "`{name}` covers every layer and loop, so its site is a bare name such as resid"
        );
        let sites: Vec<Site> = match settings.site.as_str() {
            "loop_out" | "logits" | "exit_gate" => vec![settings.site.parse()?],
            part => model
                .core
                .clone()
                .map(|layer| format!("{part}.{layer}").parse())
                .collect::<Result<_, _>>()?,
        };
        model.check(Site { only: settings.from_loop, ..sites[0] })?;
        require!(
            !sites[0].point.is_read_only(),
            "`{name}`: {} can be read but not changed",
            settings.site
        );

        let chat = if settings.raw { ChatSettings::raw() } else { context.study.chat.clone() };
        let cases = settings.cases.iter().map(|case| Case::new(&name, case, donor, &chat, context));
        let cases = cases.collect::<Result<Vec<_>>>()?;
        require!(
            !cases.is_empty()
                && cases.iter().all(|case| case.answers.len() == cases[0].answers.len()),
            "`{name}` needs cases, either all with a foil or all without"
        );
        let columns = match settings.by {
            Grain::Layer => vec!["all".into()],
            Grain::Position => {
                cases.iter().try_for_each(|case| {
                    require_equal_lengths(&name, [&cases[0].clean, &case.clean], context.checkpoint)
                })?;
                cases[0].clean.iter().map(|&id| context.checkpoint.tokenizer.piece(id)).collect()
            }
            Grain::Head => {
                require!(
                    matches!(
                        sites[0].point,
                        Point::Layer(Part::Q | Part::K | Part::V | Part::AttnHeads, _)
                    ),
                    "`{name}` goes by head, so its site must be attn_heads, q, k or v"
                );
                (0..model.width(sites[0].point) / model.head_dim)
                    .map(|head| head.to_string())
                    .collect()
            }
        };
        let by_logits = cases.iter().all(|case| case.answers.iter().map(Vec::len).eq([1, 1]));
        Ok(Self {
            name,
            sites,
            donor,
            by: settings.by,
            columns,
            control: settings.control,
            cases,
            by_logits,
        })
    }

    pub fn layers(&self, model: &Geometry) -> Vec<usize> {
        self.sites.iter().map(|site| site.point.layer().unwrap_or(model.core.end)).collect()
    }

    /// For a prompt of a case. The measure is the first one's score, less the second's if there is one.
    pub fn questions(&self, case: &Case, prompt: &[u32], model: &Geometry) -> Vec<Question> {
        let last = Some(model.last_loop());
        if !self.by_logits {
            return case
                .answers
                .iter()
                .map(|answer| continuation::ask(prompt, answer, last))
                .collect();
        }
        let (site, positions) =
            (Site { point: Point::Logits, only: last }, Spans::starting_at(prompt.len() - 1));
        vec![(
            prompt.into(),
            vec![Tap { site, positions, read: Read::Logits(case.answers.concat()) }],
        )]
    }

    /// From the outcome of one of those questions.
    pub fn score(&self, outcome: &Outcome) -> f64 {
        match outcome.readings[0].numbers() {
            &[answer, foil] => f64::from(answer) - f64::from(foil),
            _ => continuation::log_probabilities(outcome)[0],
        }
    }

    pub fn describe_measure(&self) -> &'static str {
        match (self.by_logits, self.cases[0].answers.len()) {
            (true, _) => "logit difference",
            (false, 1) => "log-probability of the answer",
            (false, _) => "log-probability of the answer less the foil's",
        }
    }

    pub fn describe_patch(&self) -> String {
        let site = self.sites[0].to_string();
        let site = site.split('.').next().unwrap_or_default();
        match self.donor {
            Donor::CleanPrompt => format!("{site} copied from the clean prompt"),
            Donor::Loop(from) => format!("{site} copied from loop {from}"),
            Donor::Zero => format!("{site} set to zero"),
            Donor::Mean => format!("{site} set to its mean"),
        }
    }
}

impl Case {
    fn new(
        map: &str,
        case: &PatchCase,
        donor: Donor,
        chat: &ChatSettings,
        Context { checkpoint, model, .. }: &Context,
    ) -> Result<Self> {
        require!(
            case.corrupted.is_some() == (donor == Donor::CleanPrompt),
            "`{map}`: a case needs a `corrupted` prompt, or else the map needs `with` or `from_loop`, but not both"
        );
        let clean = checkpoint.prompt(&case.clean, chat)?;
        let patched = checkpoint.prompt(case.corrupted.as_ref().unwrap_or(&case.clean), chat)?;
        require_equal_lengths(map, [&clean, &patched], checkpoint)?;
        let answers = [&case.answer]
            .into_iter()
            .chain(&case.foil)
            .map(|text| checkpoint.tokenizer.encode(text));
        let answers = answers.collect::<Result<Vec<_>, _>>()?;
        require!(answers.get(1) != answers.first(), "`{map}` has a foil that is its answer");
        for answer in &answers {
            require!(
                !clean.is_empty() && !answer.is_empty(),
                "`{map}` has an empty prompt, answer or foil"
            );
            engine::validate(
                model,
                &Request { tokens: [&clean[..], answer].concat(), ..Request::default() },
            )?;
        }
        Ok(Self { clean, patched, answers })
    }
}

fn require_equal_lengths(map: &str, prompts: [&[u32]; 2], checkpoint: &Checkpoint) -> Result<()> {
    let [first, second] = prompts.map(|ids| {
        let pieces: Vec<_> =
            ids.iter().map(|&id| visible(&checkpoint.tokenizer.piece(id))).collect();
        format!("{} tokens: {}", ids.len(), pieces.join("|"))
    });
    require!(
        prompts[0].len() == prompts[1].len(),
        "`{map}` pairs positions, so these prompts must be equally long:\n  {first}\n  {second}"
    );
    Ok(())
}
