//! The options that commands share. Each overrides the study setting of the same name.

use std::{path::Path, str::FromStr};

use anyhow::Result;
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use engine::{Checkpoint, Engine};
use shared::{
    geometry::Geometry,
    positions::Interval,
    results::evals::Sequence,
    study::{ChatSettings, Device, Dtype, ModelSettings, TextSettings, Thinking},
};
use strum::VariantNames;
use studies::{experiments::text, files::study, folder::RunFolder};

use crate::progress;

/// A parser for a setting that is one of a few words.
pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|word| word.parse())
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A hub id or a folder [default: the study's, the --from run's, or the demo's; none for serve]
    #[arg(long)]
    pub model: Option<String>,
    /// A branch, tag or commit on the hub
    #[arg(long)]
    revision: Option<String>,
    #[arg(long, value_parser = choice::<Device>())]
    device: Option<Device>,
    /// The precision of the cache, and the most that weights take
    #[arg(long, value_parser = choice::<Dtype>())]
    dtype: Option<Dtype>,
    /// How many times the core runs [default: the checkpoint's, or 4 with --replay]
    #[arg(long, value_name = "N")]
    loops: Option<usize>,
    /// Loop a Llama-family model's layers from A up to, but not including, B
    #[arg(long, value_name = "A..B")]
    pub replay: Option<Interval>,
    /// The share of each loop's change that is kept [default: 1/loops]
    #[arg(long, value_name = "X")]
    replay_step: Option<f32>,
    /// The cache's size [default: from free memory]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// The source of all randomness [default: the study's, or 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

impl ModelOptions {
    pub fn over(&self, base: ModelSettings) -> ModelSettings {
        ModelSettings {
            id: self.model.clone().unwrap_or(base.id.clone()),
            revision: self
                .revision
                .clone()
                .or(base.revision.filter(|_| self.model.as_ref().is_none_or(|id| *id == base.id))),
            loops: self.loops.or(base.loops),
            replay: self.replay.clone().or(base.replay),
            replay_step: self.replay_step.or(base.replay_step),
            device: self.device.unwrap_or(base.device),
            dtype: self.dtype.unwrap_or(base.dtype),
            cache_tokens: self.cache_tokens.or(base.cache_tokens),
        }
    }

    /// The settings of a command that has no study. A named model takes nothing from another.
    pub fn alone(&self, from: Option<&str>) -> Result<ModelSettings> {
        let run =
            from.map(|run| RunFolder::open(Path::new(run))).transpose()?.map(|run| run.manifest);
        let is_named = |id: &str| {
            self.model.as_ref().is_none_or(|named| {
                named == id
                    || Path::new(named)
                        .canonicalize()
                        .is_ok_and(|named| Path::new(id).canonicalize().is_ok_and(|id| id == named))
            })
        };
        Ok(self.over(match run.filter(|run| is_named(&run.study.model.id)) {
            Some(run) if Path::new(&run.study.model.id).is_dir() => run.study.model,
            Some(run) => ModelSettings { revision: Some(run.model.revision), ..run.study.model },
            None if self.model.is_some() => ModelSettings::default(),
            None => study::read("demo")?.model,
        }))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatOptions {
    /// Skip the chat template. Special tokens written in the text count as such
    #[arg(long)]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Ask the template to open the reply with reasoning
    #[arg(long, value_parser = choice::<Thinking>(), conflicts_with = "raw")]
    thinking: Option<Thinking>,
    /// The opening of the reply
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prefill: Option<String>,
}

impl ChatOptions {
    pub fn over(&self, base: ChatSettings) -> ChatSettings {
        ChatSettings {
            raw: self.raw || base.raw,
            system: self.system.clone().or(base.system),
            thinking: self.thinking.unwrap_or(base.thinking),
            prefill: self.prefill.clone().or(base.prefill),
        }
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Text")]
struct TextSource {
    /// One prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file of prompts: text with one per line, JSON Lines or CSV
    #[arg(long, value_name = "FILE")]
    prompts: Option<String>,
    /// A run, whose stored token ids are used as they are
    #[arg(long, value_name = "RUN", conflicts_with_all = ["raw", "system", "thinking", "prefill"])]
    from: Option<String>,
}

/// A model and some text for it.
#[derive(Args)]
pub struct Input {
    #[command(flatten)]
    text: TextSource,
    #[command(flatten)]
    chat: ChatOptions,
    #[command(flatten)]
    pub model: ModelOptions,
}

/// An [`Input`] that has been read and checked. The weights are not loaded yet.
pub struct Opened {
    pub settings: ModelSettings,
    pub checkpoint: Checkpoint,
    pub geometry: Geometry,
    pub sequences: Vec<Sequence>,
}

impl Input {
    pub fn settings(&self) -> Result<(ModelSettings, ChatSettings, TextSettings)> {
        let TextSource { prompt, prompts, from } = &self.text;
        let text =
            from.clone().map(TextSettings::From).or(prompts.clone().map(TextSettings::Prompts));
        let text = text.unwrap_or(TextSettings::Prompt(prompt.clone().unwrap_or_default()));
        Ok((self.model.alone(from.as_deref())?, self.chat.over(ChatSettings::default()), text))
    }

    pub fn open(&self) -> Result<Opened> {
        let (settings, chat, text) = self.settings()?;
        let checkpoint = Checkpoint::open(&settings, progress::downloads())?;
        let geometry = checkpoint.geometry(&settings)?;
        let sequences = text::read(&text, &chat, &checkpoint, &geometry)?;
        Ok(Opened { settings, checkpoint, geometry, sequences })
    }
}

/// Loads the weights, and says what is running where.
pub fn load(checkpoint: &Checkpoint, settings: &ModelSettings) -> Result<Engine> {
    let engine = Engine::load(checkpoint, settings)?;
    eprintln!("{}: {}", settings.id, engine.describe());
    Ok(engine)
}
