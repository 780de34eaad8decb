//! What OpenAI's clients expect back.

use std::time::SystemTime;

use engine::checkpoint::Tokenizer;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};
use shared::request::Stop;

use super::choice::{Delta, Scored};

/// A whole answer, or one event of a stream.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Answer {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    pub choices: Vec<AnswerChoice>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct AnswerChoice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Logprobs>,
    finish_reason: Option<Stop>,
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Said {
    Text(String),
    Message {
        role: &'static str,
        content: String,
    },
    Delta {
        /// Clients join the deltas' strings, so only the first has this.
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: String,
    },
}

#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
enum Logprobs {
    Completion {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f64>>,
        top_logprobs: Vec<Option<Map<String, Value>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<ChatToken>,
    },
}

#[derive(Clone, Serialize, JsonSchema)]
struct ChatToken {
    #[serde(flatten)]
    own: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Candidate {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

#[derive(Serialize, JsonSchema)]
pub struct Models {
    object: &'static str,
    data: [ModelCard; 1],
}

#[derive(Serialize, JsonSchema)]
pub struct ModelCard {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
}

impl ModelCard {
    pub fn new(id: &str) -> Self {
        Self { id: id.into(), object: "model", created: 0, owned_by: "looplens" }
    }

    pub fn in_a_list(self) -> Models {
        Models { object: "list", data: [self] }
    }
}

impl Usage {
    pub fn new(prompt_tokens: usize, completion_tokens: usize) -> Self {
        Self { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
    }
}

/// How replies are written out.
#[derive(Clone, Copy)]
pub struct Form {
    pub is_chat: bool,
    pub is_stream: bool,
    pub has_logprobs: bool,
}

impl Form {
    /// With no choices yet.
    pub fn answer(self, model: &str) -> Answer {
        let (prefix, object) = match (self.is_chat, self.is_stream) {
            (false, _) => ("cmpl", "text_completion"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Answer {
            id: format!("{prefix}-{:x}", now.as_nanos()),
            object,
            created: now.as_secs(),
            model: model.into(),
            choices: Vec::new(),
            usage: None,
        }
    }

    pub fn choice(
        self,
        index: usize,
        is_first: bool,
        Delta { text, tokens, finish, .. }: Delta,
        tokenizer: &Tokenizer,
    ) -> AnswerChoice {
        let said = match (self.is_chat, self.is_stream) {
            (false, _) => Said::Text(text),
            (true, false) => Said::Message { role: "assistant", content: text },
            (true, true) => Said::Delta { role: is_first.then_some("assistant"), content: text },
        };
        let write = if self.is_chat { chat_logprobs } else { completion_logprobs };
        AnswerChoice {
            index,
            said,
            logprobs: self.has_logprobs.then(|| write(&tokens, tokenizer)),
            finish_reason: finish,
        }
    }
}

/// A stop token has its entry too, since evaluation harnesses drop the last one unseen.
fn completion_logprobs(tokens: &[Scored], tokenizer: &Tokenizer) -> Logprobs {
    let top = |token: &Scored| {
        let mut top = Map::new();
        for &(id, log_prob) in token.top.iter().chain([&(token.id, token.log_prob?)]) {
            top.entry(tokenizer.piece(id)).or_insert(f64::from(log_prob).into());
        }
        Some(top)
    };
    Logprobs::Completion {
        tokens: tokens.iter().map(|token| tokenizer.piece(token.id)).collect(),
        token_logprobs: tokens.iter().map(|token| token.log_prob.map(f64::from)).collect(),
        top_logprobs: tokens.iter().map(top).collect(),
        text_offset: tokens.iter().map(|token| token.offset).collect(),
    }
}

fn chat_logprobs(tokens: &[Scored], tokenizer: &Tokenizer) -> Logprobs {
    let candidate = |&(id, logprob): &(u32, f32)| Candidate {
        token: tokenizer.piece(id),
        logprob: logprob.into(),
        bytes: tokenizer.bytes(id),
    };
    let entry = |token: &Scored| {
        Some(ChatToken {
            own: candidate(&(token.id, token.log_prob?)),
            top_logprobs: token.top.iter().map(candidate).collect(),
        })
    };
    Logprobs::Chat {
        content: tokens.iter().filter(|token| !token.is_stop).filter_map(entry).collect(),
    }
}
