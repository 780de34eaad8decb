//! A model's files: found in a folder or on the hub, and read as far as its config and tokenizer.

mod chat;
mod config;
mod source;
mod tensors;
mod tokenizer;

use std::sync::Arc;

use serde_json::Value;
use shared::{
    geometry::Geometry,
    study::{ChatSettings, ModelSettings, Thinking},
};
use xxhash_rust::xxh3::Xxh3;

use crate::{
    Error, Result,
    error::require,
    hub::{self, OnDownload},
};
use chat::ChatTemplate;
pub use config::Config;
use source::{Source, read_json};
pub(crate) use tensors::{EMBEDDING, Precision, Tensor, Tensors};
pub use tokenizer::{TextStream, Tokenizer};

/// Tokens that end a turn or a text in the models that have them, whatever a config names.
const STOP_TOKENS: [&str; 5] =
    ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// No text that people write has more, on average.
const BYTES_PER_TOKEN: usize = 64;

pub struct Checkpoint {
    source: Source,
    pub(crate) config: Config,
    pub tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    /// Each of these ends a reply.
    pub stop_tokens: Vec<u32>,
}

impl Config {
    /// Reads a model's config, and nothing else of it.
    pub fn open(settings: &ModelSettings, on_download: Arc<OnDownload>) -> Result<Self> {
        let path = Source::open(&settings.id, settings.revision.as_deref(), on_download)?
            .require("config.json")?;
        Self::parse(&read_json(&path)?, &path)
    }
}

impl Checkpoint {
    /// Fetches and reads everything but the weights.
    pub fn open(settings: &ModelSettings, on_download: Arc<OnDownload>) -> Result<Self> {
        let source = Source::open(&settings.id, settings.revision.as_deref(), on_download)?;
        let config_path = source.require("config.json")?;
        let config_json = read_json(&config_path)?;
        let config = Config::parse(&config_json, &config_path)?;
        let tokenizer = Tokenizer::open(&source.require("tokenizer.json")?)?;
        let tokenizer_config = source.json("tokenizer_config.json")?.unwrap_or_default();
        let generation_config = source.json("generation_config.json")?.unwrap_or_default();
        let template = ChatTemplate::open(&source, &tokenizer_config)?;

        let mut stop_tokens: Vec<u32> = [&config_json, &generation_config]
            .into_iter()
            .map(|config: &Value| &config["eos_token_id"])
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice))
            .filter_map(|id| id.as_u64()?.try_into().ok())
            .collect();
        let end_of_turn = template.as_ref().and_then(|chat| chat.end_of_turn(&tokenizer));
        let named =
            STOP_TOKENS.into_iter().chain(chat::special_token(&tokenizer_config["eos_token"]));
        stop_tokens.extend(named.filter_map(|name| tokenizer.id(name)).chain(end_of_turn));
        stop_tokens.retain(|&id| (id as usize) < config.geometry.vocab);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self { source, config, tokenizer, template, stop_tokens })
    }

    /// Whether the model has loops of its own, and needs no replay.
    pub fn is_looped(&self) -> bool {
        self.config.geometry.is_ouro()
    }

    pub fn geometry(&self, settings: &ModelSettings) -> Result<Geometry> {
        self.config.looped(settings)
    }

    /// Fetches the weights and reads their headers.
    pub(crate) fn tensors(&self) -> Result<Tensors> {
        Tensors::open(&self.source)
    }

    /// Brings the weights onto this machine without loading them.
    pub fn fetch_weights(&self) -> Result<()> {
        self.tensors().map(drop)
    }

    /// None for a folder.
    pub fn commit(&self) -> Option<&str> {
        self.source.commit()
    }

    /// What identifies these very weights: the hub's commit, or a hash of a folder's files.
    pub fn revision(&self) -> Result<String> {
        if let Some(commit) = self.commit() {
            return Ok(commit.into());
        }
        let mut hash = Xxh3::new();
        for path in
            [self.source.require("config.json")?].into_iter().chain(tensors::files(&self.source)?)
        {
            hub::read_in_pieces(&path, |piece| hash.update(piece))
                .map_err(|error| Error::damaged(&path, error))?;
        }
        Ok(format!("{:016x}", hash.digest()))
    }

    /// The tokens that the model is given for a question.
    pub fn prompt(&self, question: &str, chat: &ChatSettings) -> Result<Vec<u32>> {
        let prefill = chat.prefill.as_deref().unwrap_or_default();
        if chat.raw {
            require!(
                chat.system.is_none(),
                "raw text has no system message: drop one or the other"
            );
            return self
                .tokenizer
                .encode_document(&self.within_reason(format!("{question}{prefill}"))?);
        }
        let system = chat.system.iter().map(|system| ("system", system.as_str()));
        let turns: Vec<_> = system.chain([("user", question)]).collect();
        self.conversation(&turns, chat.thinking, prefill)
    }

    /// The tokens of (role, content) turns, and of the opening of the reply to them.
    pub fn conversation(
        &self,
        turns: &[(&str, &str)],
        thinking: Thinking,
        prefill: &str,
    ) -> Result<Vec<u32>> {
        self.tokenizer.encode(&self.within_reason(self.render(turns, thinking)? + prefill)?)
    }

    /// Spares the tokenizer a text that is far past the context.
    fn within_reason(&self, text: String) -> Result<String> {
        let (bytes, context) = (text.len(), self.config.geometry.context);
        require!(
            bytes / BYTES_PER_TOKEN <= context,
            "the text has {bytes} bytes, and the model's context holds {context} tokens"
        );
        Ok(text)
    }

    /// A conversation of (role, content) turns, up to the start of the assistant's reply.
    pub fn render(&self, turns: &[(&str, &str)], thinking: Thinking) -> Result<String> {
        let template = self.template.as_ref().ok_or_else(|| {
            Error::Invalid("this checkpoint has no chat template: pass --raw for plain text".into())
        })?;
        template.render(turns, thinking, true)
    }
}
