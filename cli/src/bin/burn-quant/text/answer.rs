//! Turns tokens into text as they come. Bytes that are no UTF-8 become replacement characters.

use anyhow::{Error, Result};
use tokenizers::{
    DecodeStream, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer,
};

type Stream<'a> = DecodeStream<
    'a,
    ModelWrapper,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub struct Answer<'a> {
    /// All that has been given out.
    pub text: String,
    tokenizer: &'a Tokenizer,
    stream: Stream<'a>,
    /// The tokens that the stream holds back.
    held: Vec<u32>,
    /// The start of a character, from tokens such as `<0xE2>`.
    bytes: Vec<u8>,
    /// The token of the byte `A`, if the vocabulary has such tokens.
    stand_in: Option<u32>,
}

impl<'a> Answer<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let is_byte = |&token: &u32| tokenizer.decode(&[token], true).is_ok_and(|text| text == "A");
        let (stand_in, stream) =
            (tokenizer.token_to_id("<0x41>").filter(is_byte), tokenizer.decode_stream(true));
        Self {
            text: String::new(),
            tokenizer,
            stream,
            held: Vec::new(),
            bytes: Vec::new(),
            stand_in,
        }
    }

    /// The text that `token` completes.
    pub fn push(&mut self, token: u32) -> Result<&str> {
        let (start, name) =
            (self.text.len(), self.tokenizer.id_to_token(token).unwrap_or_default());
        let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).zip(self.stand_in) {
            // The library replaces a whole run of bytes for one bad one, even those already printed.
            Some((byte, stand_in)) => {
                self.step(stand_in)?;
                self.text.pop();
                self.bytes.push(byte);
                if str::from_utf8(&self.bytes).err().is_none_or(|error| error.error_len().is_some())
                {
                    let unfinished = self.bytes.pop_if(|byte| (0xc2..=0xf4).contains(byte));
                    self.flush_bytes();
                    self.bytes.extend(unfinished);
                }
            }
            None => {
                self.flush_bytes();
                self.step(token)?;
            }
        }
        Ok(&self.text[start..])
    }

    /// What was still waiting for the rest of a character.
    pub fn finish(mut self) -> Result<String> {
        let start = self.text.len();
        self.flush_bytes();
        Ok(self.text.split_off(start)
            + &self.tokenizer.decode(&self.held, true).map_err(Error::msg)?)
    }

    fn step(&mut self, token: u32) -> Result<()> {
        self.held.push(token);
        if let Some(piece) = self.stream.step(token).map_err(Error::msg)? {
            self.text += &piece;
            self.held.clear();
        }
        Ok(())
    }

    fn flush_bytes(&mut self) {
        self.text += &String::from_utf8_lossy(&std::mem::take(&mut self.bytes));
    }
}
