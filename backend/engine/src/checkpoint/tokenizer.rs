//! Text to tokens and back. Special tokens are kept in both directions.

use std::path::Path;

use tokenizers::{DecodeOptions, EncodeOptions, pipeline::Model};

use super::source::read_text;
use crate::{Error, Result};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(super) fn open(path: &Path) -> Result<Self> {
        tokenizers::from_str(&read_text(path)?)
            .map(Self)
            .map_err(|error| Error::damaged(path, error))
    }

    /// The text's tokens and no others.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::no_specials())
    }

    /// The text after the model's BOS, if it uses one and the text does not bring its own.
    pub(super) fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        let own = self.encode(text)?;
        // What the tokenizer puts around a text may include an EOS, which a prompt must not have.
        let (bare, framed) = (self.encode("a")?, self.encode_with("a", EncodeOptions::default())?);
        let start = framed.iter().position(|id| Some(id) == bare.first()).unwrap_or(0);
        let opening = &framed[..start];
        Ok(if own.starts_with(opening) { own } else { [opening, &own].concat() })
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings = self.0.encode(text, &options.without_padding().without_truncation()).wait();
        let encodings =
            encodings.map_err(|error| Error::Invalid(format!("cannot encode: {error}")))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.decode_tokens(&[id], &DecodeOptions::default()).is_empty()
    }

    /// The bytes that a token adds to a text. They may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let token = self.0.id_to_token(id).unwrap_or_default();
        if matches!(self.0.get_model(), Model::BPE(bpe) if bpe.is_byte_level()) {
            return match self.0.decode(&[id], &DecodeOptions::keep_specials()) {
                Ok(text) if !text.contains(char::REPLACEMENT_CHARACTER) => text.into(),
                _ => token.chars().map(byte_of).collect(),
            };
        }
        // SentencePiece spells a byte as <0x0A> and a space as ▁.
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => vec![byte],
            None => token.replace('▁', " ").into(),
        }
    }

    /// The text that some tokens add to what precedes them.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<_> = ids.iter().flat_map(|&id| self.bytes(id)).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// One token as text, with the bytes of a partial character spelt as `\xE2`.
    pub fn piece(&self, id: u32) -> String {
        let mut piece = String::new();
        for chunk in self.bytes(id).utf8_chunks() {
            piece.push_str(chunk.valid());
            piece.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
        }
        piece
    }

    /// A hash of every token's text.
    pub fn fingerprint(&self) -> String {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for id in 0..self.0.get_vocab_size(true) as u32 {
            hash.update(self.0.id_to_token(id).unwrap_or_default().as_bytes());
            hash.update(&[0]);
        }
        format!("{:016x}", hash.digest())
    }
}

/// Turns tokens into text as they come, holding back the start of a character that spans several.
#[derive(Default)]
pub struct TextStream(Vec<u8>);

impl TextStream {
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Option<u32>, is_last: bool) -> String {
        self.0.extend(token.into_iter().flat_map(|token| tokenizer.bytes(token)));
        let tail = self.0.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_partial =
            !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held = self.0.split_off(self.0.len() - if is_partial { tail.len() } else { 0 });
        String::from_utf8_lossy(&std::mem::replace(&mut self.0, held)).into()
    }
}

/// A byte-level vocabulary writes printable bytes as themselves, and the rest in order from U+0100.
fn byte_of(symbol: char) -> u8 {
    let mut unprintable =
        (0..=u8::MAX).filter(|byte| !matches!(byte, 33..=126 | 161..=172 | 174..));
    u8::try_from(symbol).ok().or_else(|| unprintable.nth(symbol as usize - 256)).unwrap_or(b'?')
}
