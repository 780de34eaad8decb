//! Study files and presets.

use std::path::{self, Path};

use shared::study::{Study, TextSettings};

use super::{bank, concept, parse_toml, read_text};
use crate::{Error, Result, error::At};

pub const PRESETS: [(&str, &str); 2] = [
    ("demo", include_str!("../../data/demo.toml")),
    ("ouro", include_str!("../../data/ouro.toml")),
];

/// A preset's commented study file.
pub fn preset(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|(preset, _)| *preset == name).map(|(_, text)| *text)
}

/// A preset by name, or a study file, whose paths are taken from its own folder.
pub fn read(name: &str) -> Result<Study> {
    let path = Path::new(name);
    if let Some(text) = preset(name) {
        return parse_toml(path, text);
    }
    if !path.is_file() {
        let presets = PRESETS.map(|(name, _)| name).join(", ");
        return Err(Error::file(
            path,
            format!("this is neither a study file nor a preset ({presets})"),
        ));
    }
    let mut study = parse_toml(path, &read_text(path)?)?;
    anchor(&mut study, &path::absolute(path).at(path)?.with_file_name(""));
    Ok(study)
}

/// Makes a study's relative paths start from `folder`, so that it can be run from anywhere.
pub fn anchor(study: &mut Study, folder: &Path) {
    for path in paths(study, |id| !id.is_empty() && folder.join(id).is_dir()) {
        *path = folder.join(&*path).display().to_string();
    }
}

/// Every setting that names a file or a folder. `is_local` tells a model's folder from a hub id.
pub(crate) fn paths(study: &mut Study, is_local: impl Fn(&str) -> bool) -> Vec<&mut String> {
    let others = study.second_opinion.iter_mut().flat_map(|opinion| &mut opinion.models);
    let models = others.chain([&mut study.model]).map(|model| &mut model.id);
    let mut paths = Vec::from_iter(models.filter(|id| is_local(id)));
    paths.extend(study.label_probes.iter_mut().flat_map(|probes| &mut probes.file));
    paths.extend(
        study.answer_lens.iter_mut().flat_map(|lens| &mut lens.edits).map(|edit| &mut edit.vector),
    );
    if let Some(TextSettings::Prompts(path) | TextSettings::From(path)) = &mut study.text {
        paths.push(path);
    }
    if let Some(evals) = &mut study.evals {
        for bank in &mut evals.banks {
            paths.extend(
                bank.path
                    .iter_mut()
                    .chain(Some(&mut bank.source).filter(|source| !bank::is_named(source))),
            );
        }
        paths.extend(evals.edits.iter_mut().map(|edit| &mut edit.vector));
    }
    let concepts = study.steering.iter_mut().flat_map(|steering| &mut steering.concepts);
    paths.extend(
        concepts.map(|concept| &mut concept.source).filter(|source| !concept::is_built_in(source)),
    );
    paths
}

pub fn to_toml(study: &Study) -> Result<String> {
    toml::to_string(study)
        .map_err(|error| Error::Invalid(format!("the study cannot be saved: {error}")))
}
