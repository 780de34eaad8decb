//! What the model is given to write about, plainly and with a request for a tone.

use engine::Checkpoint;
use shared::study::ChatSettings;

use crate::Result;

const TOPICS: &str = include_str!("../../../data/topics.txt");
/// The conditions that are not steered.
pub const TONES: [&str; 3] = ["natural", "asked negative", "asked positive"];

/// In a frame, `{}` is the topic. In a tone, it is the filled frame.
struct Wording {
    frames: [&'static str; 3],
    tones: [&'static str; TONES.len()],
}

const REQUESTS: Wording = Wording {
    frames: [
        "Write a few sentences about {}.",
        "Describe {} in a short paragraph.",
        "Tell a very short story set around {}.",
    ],
    tones: ["{}", "{} Use a gloomy, negative tone.", "{} Use a cheerful, positive tone."],
};
const OPENINGS: Wording = Wording {
    frames: [
        "People often ask what I remember about {}. I",
        "This page of my diary is about {}. That day",
        "A visitor's notes on {}: first of all,",
    ],
    tones: [
        "{}",
        "What follows is gloomy and negative.\n{}",
        "What follows is cheerful and positive.\n{}",
    ],
};

pub fn count() -> usize {
    TOPICS.lines().count() * REQUESTS.frames.len()
}

/// A prompt's tokens under each tone. With no chat, it is an opening to be continued.
pub fn tokens(
    index: usize,
    chat: Option<&ChatSettings>,
    checkpoint: &Checkpoint,
) -> Result<Vec<Vec<u32>>> {
    let (Wording { frames, tones }, chat) = match chat {
        Some(chat) => (REQUESTS, ChatSettings { prefill: None, ..chat.clone() }),
        None => (OPENINGS, ChatSettings::raw()),
    };
    // Topics go in fours, so that a held-out prompt's topic is held out in every frame.
    let topics: Vec<_> = TOPICS.lines().collect();
    let text = frames[(index / topics.len() + index) % frames.len()]
        .replace("{}", topics[index % topics.len()]);
    tones.iter().map(|tone| Ok(checkpoint.prompt(&tone.replace("{}", &text), &chat)?)).collect()
}
