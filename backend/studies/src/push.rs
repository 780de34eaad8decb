//! A steering push that a user describes: a vector from a file, a site and a strength.

use std::path::Path;

use serde::Serialize;
use shared::{
    geometry::Geometry,
    request::{Change, Edit, Request, Spans},
    results::steering::VectorNote,
    site::Site,
    study::{PushSettings, Scale},
    vector,
};

use crate::{
    Error, Result,
    error::{At, require},
    files::{arrays, read_text},
};

const MAX_RANDOM: usize = 4096;

#[derive(Clone, Serialize)]
pub struct Push {
    site: Site,
    vector: Vec<f32>,
    kind: Kind,
}

#[derive(Clone, Copy, Serialize)]
enum Kind {
    Add,
    AddScaled,
    ProjectOut,
}

impl Push {
    pub fn read(settings: &PushSettings, model: &Geometry) -> Result<Self> {
        let path = Path::new(&settings.vector);
        let (raw, note_path) = (arrays::read_vector(path)?, path.with_extension("json"));
        let is_from_a_run = note_path.exists()
            && path.file_stem().is_some_and(|stem| stem.to_string_lossy().parse::<Site>().is_ok());
        let note: Option<VectorNote> = is_from_a_run
            .then(|| serde_json::from_str(&read_text(&note_path)?).at(&note_path))
            .transpose()?;
        let site = settings.at.or(note.as_ref().map(|note| note.site));
        let site = site.ok_or_else(|| {
            Error::file(path, "this vector is not from a run, so it needs a site (--at)")
        })?;
        let scale = settings.scale.or(note.map(|note| Scale::Norm(note.norm)));
        Self::new(raw, site, settings.alpha, scale, settings.project_out, model).at(path)
    }

    /// Its length is `alpha` times `scale`, or with none, times the vector's own.
    pub fn new(
        raw: Vec<f32>,
        site: Site,
        alpha: f32,
        scale: Option<Scale>,
        project_out: bool,
        model: &Geometry,
    ) -> Result<Self> {
        require!(
            vector::norm(&raw) != 0.0 || scale.is_none(),
            "the vector is all zeros, so it has no direction"
        );
        let (kind, vector) = match scale {
            _ if project_out => (Kind::ProjectOut, raw),
            None => (Kind::Add, raw.iter().map(|x| alpha * x).collect()),
            Some(Scale::Norm(norm)) => (Kind::Add, vector::with_norm(&raw, alpha * norm)),
            Some(Scale::Token) => (Kind::AddScaled, vector::with_norm(&raw, alpha)),
        };
        let push = Self { site, vector, kind };
        engine::validate(
            model,
            &Request {
                tokens: vec![0],
                edits: vec![push.edit(Spans::all())],
                ..Request::default()
            },
        )?;
        Ok(push)
    }

    /// The name of a study's edit, and its push followed by the same in random directions.
    pub fn with_controls(
        settings: &PushSettings,
        index: usize,
        model: &Geometry,
        seed: u64,
    ) -> Result<(String, Vec<Self>)> {
        require!(
            settings.random <= MAX_RANDOM,
            "an edit may have at most {MAX_RANDOM} random directions"
        );
        let own = Self::read(settings, model)?;
        let random = |control| {
            let direction = vector::random(own.vector.len(), seed, &[control]);
            Self { vector: vector::with_norm(&direction, vector::norm(&own.vector)), ..own }
        };
        let pushes = [own.clone()].into_iter().chain((0..settings.random).map(random)).collect();
        Ok((settings.name.clone().unwrap_or(format!("edit {}", index + 1)), pushes))
    }

    pub fn edit(&self, positions: Spans) -> Edit {
        let change = match self.kind {
            Kind::Add => Change::Add,
            Kind::AddScaled => Change::AddScaled,
            Kind::ProjectOut => Change::ProjectOut,
        };
        Edit { site: self.site, positions, change: change(self.vector.clone()) }
    }
}
