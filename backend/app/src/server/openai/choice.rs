//! One reply as it is written: its text up to a stop string, and its log-probabilities.

use engine::{
    Update,
    checkpoint::{TextStream, Tokenizer},
};
use shared::request::Stop;

use super::asked::Order;

/// What an update adds to a reply.
#[derive(Default)]
pub struct Delta {
    pub text: String,
    pub tokens: Vec<Scored>,
    pub generated: usize,
    pub finish: Option<Stop>,
}

impl Delta {
    pub fn add(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        self.generated += next.generated;
        self.finish = next.finish;
    }
}

pub struct Scored {
    pub id: u32,
    /// The characters of text before it.
    pub offset: usize,
    /// None for a prompt's first token, which nothing predicts.
    pub log_prob: Option<f32>,
    pub top: Vec<(u32, f32)>,
    pub is_stop: bool,
}

pub struct Choice {
    prompt: Vec<u32>,
    stops: Vec<String>,
    /// Whether the prompt has yet to be repeated.
    echo: bool,
    top: usize,
    characters: TextStream,
    /// Text that may turn out to start a stop string.
    held: String,
    /// The characters that the tokens so far have begun.
    offset: usize,
}

impl Choice {
    pub fn new(order: &Order, prompt: Vec<u32>) -> Self {
        let (stops, top) = (order.stops.clone(), order.logprobs.unwrap_or(0));
        Self {
            prompt,
            stops,
            echo: order.echo,
            top,
            characters: TextStream::default(),
            held: String::new(),
            offset: 0,
        }
    }

    pub fn take(&mut self, update: &Update, tokenizer: &Tokenizer) -> Delta {
        let mut delta = Delta { generated: update.token.iter().len(), ..Delta::default() };
        let mut scored = |id: u32, log_prob, top, is_stop| {
            let offset = self.offset;
            self.offset += tokenizer.bytes(id).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            Scored { id, offset, log_prob, top, is_stop }
        };
        if std::mem::take(&mut self.echo) {
            delta.text = tokenizer.decode(&self.prompt);
            delta.tokens.push(scored(self.prompt[0], None, Vec::new(), false));
        }
        for reading in &update.readings {
            let given = self.prompt.get(reading.position + 1).copied();
            if let Some((id, readout)) = given.or(update.token).zip(reading.readout()) {
                let top = readout
                    .top
                    .iter()
                    .take(self.top)
                    .map(|&(id, logit)| (id, logit - readout.log_sum))
                    .collect();
                let is_stop = given.is_none() && update.stop == Some(Stop::Stop);
                delta.tokens.push(scored(
                    id,
                    readout.actual.map(|actual| actual.log_prob),
                    top,
                    is_stop,
                ));
            }
        }

        self.held += &self.characters.push(tokenizer, update.word(), update.is_last);
        let stopped = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let may_start_one = |at: &usize| {
            !update.is_last && self.stops.iter().any(|stop| stop.starts_with(&self.held[*at..]))
        };
        let end = stopped.or(self.held.char_indices().map(|(at, _)| at).find(may_start_one));
        delta.text.extend(self.held.drain(..end.unwrap_or(self.held.len())));
        delta.finish =
            stopped.map(|_| Stop::Stop).or(update.stop).or(update.is_last.then_some(Stop::Length));
        delta
    }
}
