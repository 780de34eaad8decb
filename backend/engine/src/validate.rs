//! Checks a request against a model once, so that no kernel meets an index that is out of range.

use shared::{
    geometry::{Family, Geometry, MAX_LOOPS},
    request::{Change, Read, Request, Start},
    site::{Part, Point, Site, SiteError},
};

use crate::{Error, Result, error::require};

/// The most candidates in a readout.
const MAX_TOP: usize = 100;
/// The most tokens in a tap of some logits.
const MAX_LOGITS: usize = 4096;
/// The most edits, and the most taps, in a request.
const MAX_HOOKS: usize = 16_384;

/// Returns the geometry that the request runs with.
pub fn validate(model: &Geometry, request: &Request) -> Result<Geometry> {
    let mut model = Geometry { loops: request.loops.unwrap_or(model.loops), ..model.clone() };
    if let Some(step) = request.replay_step {
        require!(
            !model.is_ouro() && step.is_finite(),
            "a replay step is a number, and Ouro takes none"
        );
        model.family = Family::Llama { step: Some(step) };
    }
    require!(
        request.edits.len().max(request.taps.len()) <= MAX_HOOKS,
        "a request takes at most {MAX_HOOKS} edits and as many taps"
    );
    let Geometry { loops, vocab, context, .. } = model;
    require!((1..=MAX_LOOPS).contains(&loops), "loops must be from 1 to {MAX_LOOPS}");
    require!(!request.tokens.is_empty(), "the prompt has no tokens");
    if request.tokens.len() > context {
        return Err(Error::PastContext { tokens: request.tokens.len(), context });
    }
    for token in
        request.tokens.iter().chain(request.sampling.iter().flat_map(|sampling| &sampling.stop))
    {
        require!(
            (*token as usize) < vocab,
            "the token {token} is outside the vocabulary of {vocab}"
        );
    }
    if let Some(sampling) = &request.sampling {
        require!(
            (0.0..f32::INFINITY).contains(&sampling.temperature),
            "temperature must be 0 or more"
        );
        require!(
            sampling.top_p > 0.0 && sampling.top_p <= 1.0,
            "top-p must be above 0 and at most 1"
        );
        require!(sampling.max_tokens > 0, "max-tokens must be at least 1");
        if let Some(threshold) = sampling.exit_threshold {
            require!(model.is_ouro(), "an exit threshold needs an exit gate, which only Ouro has");
            require!((0.0..=1.0).contains(&threshold), "an exit threshold must be from 0 to 1");
            require!(
                !request.taps.iter().any(|tap| matches!(tap.read, Read::Readout { .. })),
                "readouts describe the last loop's token, so they cannot go with an exit threshold"
            );
        }
    }
    request.start.iter().try_for_each(|start| check_start(&model, request, start))?;

    for edit in &request.edits {
        model.check(edit.site)?;
        if edit.site.point.is_read_only() {
            return Err(SiteError::new(edit.site, "can be read but not changed").into());
        }
        match &edit.change {
            Change::Add(v) | Change::AddScaled(v) | Change::Replace(v) => {
                vector(&model, edit.site, v)?
            }
            Change::ProjectOut(v) => {
                vector(&model, edit.site, v)?;
                require!(v.iter().any(|&x| x != 0.0), "a vector of zeros has no direction");
            }
            Change::Zero => {}
        }
    }
    for tap in &request.taps {
        model.check(tap.site)?;
        match (&tap.read, tap.site.point) {
            (Read::Values, _) => {}
            (_, Point::ExitGate | Point::Layer(Part::AttnProbs, _)) => {
                return Err(SiteError::new(tap.site, "can only be read whole").into());
            }
            (Read::Norm, _) => {}
            (Read::Logits(tokens), point) => {
                require!(
                    tokens.len() <= MAX_LOGITS,
                    "a tap picks at most {MAX_LOGITS} logits: read `values` for more"
                );
                require!(
                    point == Point::Logits && tokens.iter().all(|&id| (id as usize) < vocab),
                    "only `logits` has entries for the vocabulary's tokens"
                );
            }
            (Read::Project(v), _) => vector(&model, tap.site, v)?,
            (
                Read::Readout { top },
                Point::Logits | Point::Layer(Part::Resid | Part::ResidMid, _),
            ) => {
                let most = MAX_TOP.min(vocab);
                require!((1..=most).contains(top), "a readout keeps from 1 to {most} top tokens");
            }
            (Read::Readout { .. }, _) => {
                return Err(
                    SiteError::new(tap.site, "has no readout: use logits or a residual").into()
                );
            }
        }
    }
    Ok(model)
}

fn check_start(model: &Geometry, request: &Request, start: &Start) -> Result<()> {
    let is_whole = [&start.states, &start.loop_input]
        .iter()
        .all(|states| states.len() == request.tokens.len() * model.hidden);
    let is_in_core = start.in_loop.index() < model.loops
        && (model.core.start..=model.core.end).contains(&start.layer);
    require!(
        is_whole && is_in_core && request.sampling.is_none(),
        "a start needs a place in the core and a state for every token, and cannot generate"
    );
    for site in
        request.edits.iter().map(|edit| edit.site).chain(request.taps.iter().map(|tap| tap.site))
    {
        require!(
            model.depth_of(site) >= (start.in_loop, start.layer),
            "{site} comes before the start"
        );
    }
    Ok(())
}

fn vector(model: &Geometry, site: Site, vector: &[f32]) -> Result<()> {
    let (width, length) = (model.width(site.point), vector.len());
    require!(length == width, "{site} has {width} values, and the vector has {length}");
    require!(
        vector.iter().all(|x| x.is_finite()),
        "the vector for {site} holds a NaN or an infinity"
    );
    Ok(())
}
