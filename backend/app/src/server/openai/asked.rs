//! What OpenAI's clients send, with loops and steering as extra fields.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shared::{
    api::Steer,
    request::{Read, Request, Sampling, Spans, Tap},
    site::{Point, Site},
    study::{ChatSettings, Thinking},
};

use crate::server::{
    Refusal,
    live::{Live, PLACES, require_room},
};

/// The reply's cap where OpenAI has none, as cache pages are reserved for the whole of it.
const CHAT_TOKENS: usize = 2048;
const COMPLETION_TOKENS: usize = 16;
const MAX_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Deserialize, JsonSchema)]
pub struct Completion {
    prompt: Prompt,
    echo: Option<bool>,
    /// How many likeliest tokens to give beside each.
    logprobs: Option<usize>,
    #[serde(flatten)]
    settings: Settings,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a prompt is a string, a list of token ids, or a list of either")]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    Batch(Vec<Vec<u32>>),
}

#[derive(Deserialize, JsonSchema)]
pub struct Chat {
    messages: Vec<Message>,
    max_completion_tokens: Option<usize>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    /// The chat template's `enable_thinking`.
    thinking: Option<Thinking>,
    #[serde(flatten)]
    settings: Settings,
}

#[derive(Deserialize, JsonSchema)]
struct Message {
    role: String,
    content: Content,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a message's content is a string, or a list of text parts")]
enum Content {
    Whole(String),
    Parts(Vec<TextPart>),
}

#[derive(Deserialize, JsonSchema)]
struct TextPart {
    text: String,
}

#[derive(Deserialize, JsonSchema)]
struct Settings {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// Replies to each prompt.
    n: Option<usize>,
    seed: Option<i64>,
    stop: Option<Stops>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// In place of the model's loop count.
    loops: Option<usize>,
    steer: Option<Vec<Steer>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "stop is a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Either kind of request, in the engine's terms.
pub struct Order {
    pub is_chat: bool,
    /// One per choice.
    pub requests: Vec<Request>,
    pub prompt_tokens: usize,
    pub stops: Vec<String>,
    pub echo: bool,
    pub logprobs: Option<usize>,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Completion {
    pub fn order(self, live: &Live) -> Result<Order, Refusal> {
        let encode = |text: &String| live.checkpoint.prompt(text, &ChatSettings::raw());
        let prompts = match self.prompt {
            Prompt::Text(text) => vec![encode(&text)?],
            Prompt::Tokens(tokens) => vec![tokens],
            Prompt::Texts(texts) => {
                texts.iter().take(PLACES + 1).map(encode).collect::<Result<_, _>>()?
            }
            Prompt::Batch(batch) => batch,
        };
        self.settings.order(
            live,
            prompts,
            COMPLETION_TOKENS,
            self.echo == Some(true),
            self.logprobs,
        )
    }
}

impl Chat {
    pub fn order(mut self, live: &Live) -> Result<Order, Refusal> {
        let text = |message: &Message| match &message.content {
            Content::Whole(text) => text.clone(),
            Content::Parts(parts) => parts.iter().map(|part| part.text.as_str()).collect(),
        };
        let (texts, mut turns) = (Vec::from_iter(self.messages.iter().map(text)), Vec::new());
        for (message, text) in self.messages.iter().zip(&texts) {
            turns.push(match message.role.as_str() {
                "system" | "developer" => ("system", text.as_str()),
                role @ ("user" | "assistant") => (role, text.as_str()),
                role => {
                    return Err(Refusal::bad(format!(
                        "the role `{role}` is not system, developer, user or assistant"
                    )));
                }
            });
        }
        let context = live.model.geometry.context;
        if !(1..=context).contains(&turns.len()) {
            return Err(Refusal::bad(format!("there must be from 1 to {context} messages")));
        }
        if self.top_logprobs.is_some() && self.logprobs != Some(true) {
            return Err(Refusal::bad("`top_logprobs` needs `logprobs`"));
        }
        let prompt = live.checkpoint.conversation(&turns, self.thinking.unwrap_or_default(), "")?;
        self.settings.max_tokens = self.max_completion_tokens.or(self.settings.max_tokens);
        let logprobs = (self.logprobs == Some(true)).then(|| self.top_logprobs.unwrap_or(0));
        Ok(Order {
            is_chat: true,
            ..self.settings.order(live, vec![prompt], CHAT_TOKENS, false, logprobs)?
        })
    }
}

impl Settings {
    fn order(
        self,
        live: &Live,
        prompts: Vec<Vec<u32>>,
        usual_cap: usize,
        echo: bool,
        logprobs: Option<usize>,
    ) -> Result<Order, Refusal> {
        self.others.iter().try_for_each(|(name, value)| require_harmless(name, value))?;
        let stops = match self.stop {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Many(stops)) => stops,
            None => Vec::new(),
        };
        let samples = self.n.unwrap_or(1);
        let problem = match () {
            () if !(1..=PLACES).contains(&samples.saturating_mul(prompts.len())) => {
                format!("a request has from 1 to {PLACES} choices")
            }
            () if logprobs > Some(MAX_LOGPROBS) => {
                format!("at most {MAX_LOGPROBS} log-probabilities are given per token")
            }
            () if stops.len() > MAX_STOPS
                || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) =>
            {
                format!("there may be {MAX_STOPS} stop strings of up to {MAX_STOP_BYTES} bytes")
            }
            () => String::new(),
        };
        if !problem.is_empty() {
            return Err(Refusal::bad(problem));
        }

        let (prompt_tokens, mut requests) = (prompts.iter().map(Vec::len).sum(), Vec::new());
        let mut places = 0;
        for tokens in prompts {
            let mut request = Request { tokens, loops: self.loops, ..Request::default() };
            let site =
                Site { point: Point::Logits, only: Some(live.geometry(&request)?.last_loop()) };
            let positions = Spans::starting_at(if echo { 0 } else { request.tokens.len() - 1 });
            request.taps.extend(logprobs.map(|top| Tap {
                site,
                positions,
                read: Read::Readout { top: top.max(1) },
            }));
            let max_tokens = self.max_tokens.map_or_else(
                || live.limits.room(&request).map(|room| room.clamp(1, usual_cap)),
                Ok,
            )?;
            // A seed gives each prompt the reply that it would get alone. With none, all are independent.
            let seed =
                self.seed.map_or_else(|| getrandom::u64().unwrap_or_default(), |seed| seed as u64);
            let sampling = |unit: usize| Sampling {
                temperature: self.temperature.unwrap_or(1.0),
                // OpenAI allows a top-p of 0, which leaves the likeliest token.
                top_p: self
                    .top_p
                    .map_or(1.0, |top_p| if top_p == 0.0 { f32::MIN_POSITIVE } else { top_p }),
                stop: live.checkpoint.stop_tokens.clone(),
                seed,
                unit: unit as u64,
                ..Sampling::greedy(max_tokens)
            };
            request.sampling = (max_tokens > 0).then(|| sampling(0));
            request.edits = live.edits(self.steer.as_deref().unwrap_or_default(), &request)?;
            places += samples * live.places_for(&request)?;
            require_room(places)?;
            requests.extend((0..samples).map(|unit| Request {
                sampling: (max_tokens > 0).then(|| sampling(unit)),
                ..request.clone()
            }));
        }
        let stream_usage =
            self.stream_options.is_some_and(|options| options.include_usage == Some(true));
        let stops = stops.into_iter().filter(|stop| !stop.is_empty()).collect();
        Ok(Order {
            is_chat: false,
            requests,
            prompt_tokens,
            stops,
            echo,
            logprobs,
            stream: self.stream == Some(true),
            stream_usage,
        })
    }
}

/// Lets another field pass only if ignoring it changes no reply.
fn require_harmless(name: &str, value: &Value) -> Result<(), Refusal> {
    let is_harmless = match name {
        _ if value.is_null() => true,
        "model"
        | "user"
        | "store"
        | "metadata"
        | "service_tier"
        | "safety_identifier"
        | "prompt_cache_key"
        | "prompt_cache_retention"
        | "parallel_tool_calls" => true,
        "tool_choice" => *value == "none" || *value == "auto",
        "modalities" => *value == json!(["text"]),
        "frequency_penalty" | "presence_penalty" => value.as_f64() == Some(0.0),
        "best_of" => *value == 1,
        "logit_bias" => *value == json!({}),
        "suffix" => *value == "",
        "tools" => *value == json!([]),
        "response_format" => value["type"] == "text",
        _ => false,
    };
    if is_harmless {
        Ok(())
    } else {
        Err(Refusal::bad(format!("looplens does not support `{name}`")))
    }
}
